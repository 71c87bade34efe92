"""The calls that a worker answers. Each class is a request, and names the type of its reply.

Operation names and field names are part of the released protocol. Do not rename them.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar, get_args

from .device import ProviderChoice
from .evidence import Evidence, Trace

R_co = TypeVar("R_co", covariant=True)


@dataclass(eq=False)
class Call(Generic[R_co]):
    """The base class of calls.

    Declare a call as a dataclass: `class Cancel(Call[None], op="cancel", timeout="...")`.
    """

    op: ClassVar[str] = ""
    """The name of the service's method that answers the call."""
    timeout: ClassVar[str] = "call_timeout"
    """The name of the setting that limits the wait for the reply."""
    reply_type: ClassVar[Any]

    def __init_subclass__(cls, op: str = "", timeout: str = "") -> None:
        super().__init_subclass__()
        cls.op, cls.timeout = op or cls.op, timeout or cls.timeout
        if "__orig_bases__" in vars(cls):
            (cls.reply_type,) = get_args(vars(cls)["__orig_bases__"][0])


# Every worker


@dataclass
class Peaks:
    """A worker's own measurement of its peak memory, in bytes."""

    own: int | None
    children: int
    device: int | None


class GetPeaks(Call[Peaks], op="memory"):
    """Return the worker's peak memory so far."""


# Loading a text model


@dataclass
class LoadText(Call[R_co], op="load", timeout="load_timeout"):
    """Load a text model, and return the evidence of where the warm-up ran.

    A plain runtime does not warm up, so its evidence is empty.
    """

    provider: ProviderChoice
    threads: int
    max_length: int
    chunk_tokens: int
    sequences: int


@dataclass
class LoadCheckpoint(LoadText[Trace]):
    folder: str
    dtype: str


@dataclass
class LoadVllm(LoadCheckpoint):
    kv_bytes: int
    cuda_graphs: bool
    compile: bool
    offload_bytes: int


@dataclass
class DecoderLayout:
    """The shape of a decoder's KV cache, and the names of its inputs and outputs."""

    shares_cache: bool
    """Whether past and present may be one buffer."""
    kv_heads: int
    head_dim: int
    cache: dict[str, str] = field(default_factory=dict)
    """A map from each past input to the present output that feeds the input."""
    input_ids: str = "input_ids"
    attention_mask: str = "attention_mask"
    position_ids: str = "position_ids"
    logits: str = "logits"
    rope_switch: int | None = None
    """The longest sequence that uses LongRoPE's short factors."""


@dataclass
class LoadDecoder(LoadText[Evidence]):
    graph: str
    layout: DecoderLayout


@dataclass
class LoadGenai(LoadText[Evidence]):
    folder: str
    on_cpu: bool
    rope_switch: int | None = None


@dataclass
class DescribeTokenizer(Call[str], op="describe_tokenizer", timeout="load_timeout"):
    """Return the tokenizer.json that transformers builds, without its vocabulary and merges."""

    folder: str


@dataclass
class LoadReference(Call[None], op="load", timeout="load_timeout"):
    folder: str
    threads: int
    layer_by_layer: bool = False
    """Whether each pass reads the weights from disk, one layer at a time."""


@dataclass
class RoundActivations(Call[None], op="round_activations"):
    """From now on, round as a quantised model's runtime does on a CPU."""

    blocks: dict[str, int]
    """The modules whose inputs are rounded to 8 bits, and how many values share a scale."""


# Streaming text


@dataclass(eq=False)
class Submit(Call[None], op="submit"):
    stream: int
    epoch: int
    prompt: list[int]
    stop_tokens: list[int]
    max_tokens: int
    temperature: float = 0
    seed: int | None = None


@dataclass
class Cancel(Call[None], op="cancel", timeout="cancel_timeout"):
    stream: int
    epoch: int


@dataclass
class Acknowledge(Call[None], op="acknowledge"):
    stream: int
    chunks: int


@dataclass
class SchedulerStatus:
    """A snapshot of the worker's scheduler."""

    running: dict[str, int]
    """The number of tokens generated so far for each running stream, by stream id."""
    waiting: list[int]
    free_slots: int
    generated: int
    """The total number of tokens that this worker has generated."""
    cpu_s: float
    kv_usage: float | None = None
    """The fraction of the KV cache in use, if all requests share one cache."""


class GetStatus(Call[SchedulerStatus], op="status"):
    """Return the scheduler's current status."""


# References for parity


@dataclass
class Generate(Call[list[int]], op="generate"):
    prompt: list[int]
    count: int


@dataclass
class Scores:
    choices: list[int]
    """The reference's top-1 token at each position, given the earlier tokens."""
    gaps: list[float]
    """The logit margins: the reference's highest logit minus its logit for the given token."""


@dataclass
class Score(Call[Scores], op="score"):
    prompt: list[int]
    tokens: list[int]


@dataclass
class ScoreSome(Call[Scores], op="score_some"):
    """Score only the tokens at `positions`, in one pass of the source model."""

    sequence: list[int]
    positions: list[int]


@dataclass
class WriteLogits(Call[list[list[tuple[int, float]]] | None], op="write_logits"):
    """Write the logits that predict each of `tokens[start:]` to a file, as raw float32 rows.

    A runtime that hides its logits returns the ids and log-probabilities of `top` tokens instead.
    """

    tokens: list[int]
    start: int
    path: str
    top: int = 0


# Graphs


@dataclass
class LoadGraph(Call[float], op="load", timeout="load_timeout"):
    """Load a graph, and return the seconds that loading took."""

    provider: ProviderChoice
    threads: int


@dataclass
class GraphSource:
    path: str
    dims: dict[str, int] = field(default_factory=dict)
    stand_in: str | None = None
    """A rewritten copy of the graph, to be loaded instead."""
    data_folder: str = ""
    """The folder that holds the copy's external data."""


@dataclass
class LoadOrtGraph(LoadGraph):
    graph: GraphSource
    optimise: bool
    profile_dir: str | None


@dataclass
class LoadTorchGraph(LoadGraph):
    path: str
    is_script: bool


@dataclass
class ProviderSetup:
    """What a program needs to open the same provider on another host."""

    provider: str
    options: dict[str, str]
    plugin: str | None
    device_id: str


@dataclass
class DescribeProvider(Call[ProviderSetup], op="describe_provider"):
    provider: ProviderChoice


class GetEvidence(Call[Evidence], op="evidence"):
    """Stop ONNX Runtime's profiling, and return the placement evidence."""


class GetTrace(Call[Trace], op="evidence"):
    """Return the trace of the graph's first run."""


@dataclass
class Connect(Call[None], op="open_channel", timeout="start_timeout"):
    """Connect to this port and send the token. The new connection carries only tensors."""

    host: str
    port: int
    token: str


@dataclass
class Share(Call[None], op="share"):
    path: str
    split: int


class Unshare(Call[None], op="unshare"):
    """Send tensors over the socket again."""


# Files made from a checkpoint


@dataclass
class ExportCheckpoint(Call[None], op="export", timeout="load_timeout"):
    checkpoint: str
    output: str
    precision: str


@dataclass
class ExportDecoder(ExportCheckpoint):
    target: str | None


@dataclass
class CutProbe(ExportCheckpoint):
    tokens: list[int]
