"""Every setting, defined once for `--NAME`, pytest's `--edge-NAME` and the profile's keys."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..errors import BadInput
from . import values
from .dtypes import DTYPES, KV_DTYPES, parse_dtype, parse_kv_dtype
from .limits import limit_texts
from .secrets import scrub
from .values import list_of, number, one_of, seconds, size, some_of, switch, text, whole_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNNAMED_MODEL = "(the server's model)"
DEVICE_KINDS = ("gpu_discrete", "gpu_integrated", "npu", "cpu")
SIGNALS = ("server", "cpu", "gpu", "thermal", "power")
CRITERIA = ("startup", "prompts", "cancellation", "parity", "placement", "memory", "accuracy")
BENCHMARKS = ("sweep", "graph", "inference", "pipeline", "soak", "capacity")

Group = Literal[
    "host", "model", "plan", "worker", "generation", "sampling", "criteria", "graph", "window",
    "sweep", "record", "data",
]  # fmt: skip
T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    """How a setting is parsed and how it appears in --help."""

    group: Group
    metavar: str | None
    """The value's placeholder in --help, or None for a flag that takes no value."""
    parse: Callable[[object], Any]
    help: str
    repeats: bool = False
    per_route: bool = True

    def argparse_keywords(self, default: object) -> dict[str, Any]:
        """Return the keywords for `add_argument`.

        An option that is not given stays None, so that the profile can supply its value.
        """
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        described = self.help + (f" (default: {shown})" if default else "")
        if self.metavar is None:
            return {"action": "store_true", "default": None, "help": described}
        action = "append" if self.repeats else "store"
        return {"action": action, "metavar": self.metavar, "help": described}


def _setting(
    default: T, group: Group, metavar: str | None, parse: Any, help: str, **traits: bool
) -> T:
    option = Option(group, metavar, parse, help, **traits)
    may_hold_a_secret = metavar in ("URL", "KEY=VALUE")  # pytest prints a failed test's arguments.
    return field(
        default_factory=lambda: default, repr=not may_hold_a_secret, metadata={"option": option}
    )


_MAX_TOKENS = 1 << 22
_count, _tokens = whole_number(1), whole_number(1, _MAX_TOKENS)


def _device(value: object) -> str:
    if not re.fullmatch(rf"({'|'.join(DEVICE_KINDS)})(:[0-9]{{1,3}})?", str(value)):
        raise ValueError(f"one of {', '.join(DEVICE_KINDS)}, with or without :NUMBER")
    return str(value)


def _models(value: object) -> tuple[str, ...]:
    """Parse one model or a list of them. A path may contain commas, so nothing is split."""
    return tuple(map(text, value if isinstance(value, list | tuple) and value else [value]))


def _sizes_by_name(value: object) -> dict[str, int | tuple[int, ...]]:
    """Parse NAME=SIZE,... items or a table. A name with several sizes keeps all of them."""
    if isinstance(value, dict):
        given = list(value.items())
    else:
        items = value if isinstance(value, list | tuple) else [value]
        given = [pair for item in items for pair in values.pairs(item).items()]
    sizes: dict[str, dict[int, None]] = {}
    try:
        for name, each in given:
            sizes.setdefault(name, {}).update(dict.fromkeys(some_of(whole_number(0))(each)))
    except ValueError:
        raise ValueError("NAME=SIZE, such as batch=1 or batch=1,4") from None
    return {name: tuple(it) if len(it) > 1 else next(iter(it)) for name, it in sizes.items()}


# fmt: off
# ruff: noqa: RUF009 - `_setting` makes a field
@dataclass(frozen=True)
class Settings:
    host_profile: Path | None = _setting(
        None, "host", "FILE", values.path,
        "the TOML file of settings and routes (default: edge-harness.toml, if it exists)",
        per_route=False)

    route: tuple[str, ...] = _setting(
        (), "model", "ROUTE", list_of(text),
        "the route to use, or 'all'; for several, repeat the option or use commas",
        repeats=True, per_route=False)
    device: str | None = _setting(
        None, "model", "DEVICE", _device,
        "use only this kind of device; add :1 for the second device of that kind")
    prefer: str | None = _setting(
        None, "model", "DEVICE", _device, "try this kind of device before the other kinds")
    model: str = _setting(
        DEFAULT_MODEL, "model", "MODEL", _models,
        "a Hugging Face model id, a checkpoint folder, an exported ONNX folder, or a GGUF model as "
        "FILE.gguf or REPO:QUANT; accept and bench "
        "also take an .onnx or .pt2 graph; repeat the option to test several models", repeats=True)
    pipeline: Path | None = _setting(
        None, "model", "FILE.toml", values.path,
        "a chain of models, in place of --model; a stage's own settings override the options",
        per_route=False)
    task: str | None = _setting(
        None, "model", "TASK", text,
        "the kind of model, such as image-classification (default: inferred from the model)")
    url: str | None = _setting(
        None, "model", "URL", text, "an OpenAI-compatible server's address, with or without /v1")
    tokenizer: str | None = _setting(
        None, "model", "MODEL", text, "read the tokenizer from this model id or folder")
    dtype: str = _setting(
        "auto", "model", "TYPE", parse_dtype,
        f"the data type: {', '.join(DTYPES)}, or a GGUF quantisation such as q4_k_m")
    max_model_len: int | None = _setting(
        None, "model", "N", whole_number(2),
        "maximum tokens per sequence, including the prompt "
        "(default: 4096, or the model's limit if lower)")
    max_num_seqs: int | None = _setting(
        None, "model", "N", _count,
        "maximum requests that run at once; further requests wait (default: 1; 2 for the criteria)")
    max_num_batched_tokens: int = _setting(
        256, "model", "N", _count, "maximum prompt tokens per prefill step")
    cuda_graphs: bool = _setting(
        False, "model", None, switch, "let vLLM capture CUDA graphs, which reserves 2 GiB more")
    compile: bool = _setting(False, "model", None, switch, "let vLLM compile with torch.compile")
    cpu_offload: int | None = _setting(
        None, "model", "SIZE", size, "let vLLM offload this much of the weights from GPU to RAM")
    gpu_layers: int | None = _setting(
        None, "model", "N", whole_number(0, 100_000),
        "the layers that llama.cpp offloads to the GPU (default: all)")
    kv_dtype: str | None = _setting(
        None, "model", "TYPE", parse_kv_dtype,
        f"the type of llama.cpp's KV cache: {', '.join(KV_DTYPES)} (default: float16)")
    digest_weights: bool = _setting(
        False, "model", None, switch, "add each weight file's SHA-256 to the plan")
    mask: tuple[str, ...] = _setting(
        (), "model", "KINDS", list_of(one_of(*DEVICE_KINDS)),
        f"ignore these kinds of device: {', '.join(DEVICE_KINDS)}", repeats=True)
    memory_limit: int | None = _setting(
        None, "model", "SIZE", size,
        "plan as if at most this much RAM were available; for a server, the most that it may use")
    allow_emulated: bool = _setting(
        False, "model", None, switch, "accept an emulator or a software adapter as the device")
    emulated_text: bool = _setting(
        False, "model", None, switch, "allow text generation on an emulator, which can take hours")
    genai: bool = _setting(
        False, "model", None, switch,
        "generate with onnxruntime-genai (always on for a vendor-prepared model folder)")

    hardware: Path | None = _setting(
        None, "plan", "FILE", values.path,
        "plan for another host; FILE is the output of 'devices --json' there", per_route=False)

    threads: int | None = _setting(
        None, "worker", "N", whole_number(1, 1024),
        "the runtime's thread count (default: the physical cores that this process may use)")
    provider_dir: str | None = _setting(
        None, "worker", "FOLDER", text, "the folder that contains the execution provider's library")
    worker_address: str = _setting(
        "127.0.0.1", "worker", "ADDRESS", text,
        "the controller's address, which workers connect to; "
        "'auto' picks the interface that reaches the default gateway")
    start_timeout: float = _setting(
        120, "worker", "SECONDS", seconds, "timeout for a worker to start and connect")
    load_timeout: float = _setting(
        1800, "worker", "SECONDS", seconds, "timeout for exporting or loading a model")
    call_timeout: float = _setting(
        300, "worker", "SECONDS", seconds, "timeout for a worker that makes no progress")
    cancel_timeout: float = _setting(
        5, "worker", "SECONDS", seconds, "timeout for a cancelled request to stop")
    close_timeout: float = _setting(
        10, "worker", "SECONDS", seconds, "timeout for a worker to exit before it is killed")

    max_tokens: int = _setting(128, "generation", "N", _count, "maximum new tokens per prompt")
    temperature: float = _setting(
        0, "sampling", "T", number(0, 100), "the sampling temperature (default: 0, greedy)")
    seed: int | None = _setting(None, "sampling", "N", whole_number(0), "the seed for sampling")

    require_route: bool = _setting(
        False, "criteria", None, switch,
        "under pytest, fail when a route is missing or a criterion is unverified")
    only: tuple[str, ...] = _setting(
        (), "criteria", "MARKERS", list_of(text),
        "run and require only these criteria", repeats=True)
    limit: tuple[str, ...] = _setting(
        (), "criteria", "LIMIT", limit_texts,
        "fail if a metric breaks this limit, such as 'ttft_s.p95<0.5' or 'decode_tok_s>=20'; "
        "can be repeated", repeats=True)
    reference: str | None = _setting(
        None, "criteria", "MODEL", text,
        "the checkpoint that parity compares with (default: the source model)")
    min_placement: float = _setting(
        0.5, "criteria", "SHARE", number(0, 1), "minimum share of the work on the device, 0 to 1")
    min_accuracy: float | None = _setting(
        None, "criteria", "SHARE", number(0, 1),
        "minimum share of the reference's score on --data, 0 to 1 "
        "(default: 0.99 with labels, 0.9 without, 0.98 for embeddings)")

    data: Path | None = _setting(
        None, "data", "PATH", values.path,
        "a folder of pictures or audio, or a file of texts (default: a few built-in samples)")
    max_samples: int | None = _setting(
        None, "data", "N", _count, "use a seeded subset of at most this many samples")
    recogniser: str = _setting(
        "openai/whisper-base", "data", "MODEL", text,
        "the Whisper checkpoint that listens to a voice, for the accuracy criterion")

    inputs: Path | None = _setting(
        None, "graph", "FILE.npz", values.path,
        "the graph's inputs, or a folder of such files (default: generated values)")
    dim: Mapping[str, int | tuple[int, ...]] = _setting(
        {}, "graph", "NAME=SIZE", _sizes_by_name,
        "set the size of a free (dynamic) dimension; several sizes (batch=1,4) each run",
        repeats=True)
    runs: int | None = _setting(
        None, "graph", "N", whole_number(1, 1_000_000),
        "the number of timed runs (default: 10 when placing a graph, 6 in a benchmark)")
    profile_dir: Path | None = _setting(
        None, "graph", "FOLDER", values.path, "save the runtime's profiler output in this folder")
    format: str | None = _setting(
        None, "graph", "FORMAT", text, "the format that the graph must have, such as onnx:a16w8")
    opset: int | None = _setting(None, "graph", "N", _count, "the opset that the graph must have")
    component: str | None = _setting(None, "graph", "NAME", text, "the model part in the graph")
    source_model: str | None = _setting(None, "graph", "MODEL", text, "the graph's source model")
    exporter: str | None = _setting(
        None, "graph", "NAME", text, "the tool that exported the graph (default: from the file)")

    metrics_url: str | None = _setting(
        None, "window", "URL", text, "the server's Prometheus URL (default: /metrics at --url)")
    signals: tuple[str, ...] = _setting(
        (), "window", "SIGNALS", some_of(one_of(*SIGNALS)),
        f"the signals to monitor: {', '.join(SIGNALS)} (default: all available)", repeats=True)
    max_foreign_cpu: float | None = _setting(
        None, "window", "CORES", number(0, 100_000),
        "maximum CPU cores that other processes may use "
        "(default: 0.25, or one twentieth of all cores if that is more)")
    poll: float = _setting(2, "window", "SECONDS", number(0.01, 3600), "the time between samples")
    confirm: int = _setting(6, "window", "N", _count, "consecutive idle samples to open a window")
    window_timeout: float = _setting(
        3600, "window", "SECONDS", seconds, "maximum total time to wait for clean windows")

    clean_window: bool = _setting(
        False, "sweep", None, switch, "measure only while the machine has no other load")
    retries: int = _setting(
        2, "sweep", "N", whole_number(0, 1000), "times to rerun a benchmark after a dirty window")
    benchmarks: tuple[str, ...] = _setting(
        ("sweep", "graph", "inference", "pipeline"), "sweep", "NAMES", some_of(one_of(*BENCHMARKS)),
        f"the benchmarks to run: {', '.join(BENCHMARKS)}", repeats=True, per_route=False)
    prompt_tokens: tuple[int, ...] = _setting(
        (), "sweep", "N,...", some_of(_tokens),
        "uncached prompt tokens per request (default: 2048; 256 on a CPU route)", repeats=True)
    gen_tokens: tuple[int, ...] = _setting(
        (), "sweep", "N,...", some_of(_tokens),
        "tokens to generate per request (default: 128; 32 on a CPU route)", repeats=True)
    context_tokens: tuple[int, ...] = _setting(
        (0,), "sweep", "N,...", some_of(whole_number(0, _MAX_TOKENS)),
        "context tokens before the prompt; above 0, each cell is also measured with the context "
        "cached", repeats=True)
    concurrency: tuple[int, ...] = _setting(
        (1, 2, 4), "sweep", "N,...", some_of(whole_number(1, 1024)),
        "the number of concurrent requests", repeats=True)
    max_concurrency: int | None = _setting(
        None, "sweep", "N", whole_number(1, 1024),
        "the highest concurrency that the capacity benchmark tries (default: 16; 256 for a server)")
    warmup_runs: int = _setting(
        2, "sweep", "N", whole_number(0, 1_000_000), "untimed runs before the timed runs")
    soak_time: float = _setting(300, "sweep", "SECONDS", seconds, "the soak benchmark's duration")
    graph: Path | None = _setting(
        None, "sweep", "FILE.onnx", values.path,
        "the graph that the graph benchmarks run (default: the route's probe, or a small MLP)")

    history: Path = _setting(
        Path("edge-history.jsonl"), "record", "FILE", values.path, "append records to this file")
    host: str | None = _setting(
        None, "record", "NAME", text, "this host's name in records (default: the hostname)")
    variant: str | None = _setting(None, "record", "NAME", text, "record as a separate series")
    label: Mapping[str, str] = _setting(
        {}, "record", "KEY=VALUE", values.pairs, "label each record; can be repeated", repeats=True)
# fmt: on


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}


def dashed(name: str) -> str:
    return name.replace("_", "-")


def pytest_flag(name: str) -> str:
    """Return a setting's option as it is spelled under pytest."""
    is_bare = name in ("route", "require_route", "clean_window")
    return f"--{'' if is_bare else 'edge-'}{dashed(name)}"


def parse_value(parse: Callable[[object], T], value: object, where: str) -> T:
    """Return `parse(value)`. If the value is invalid, raise BadInput that names `where`."""
    try:
        return parse(value)
    except ValueError as error:
        shown = value[0] if isinstance(value, list) and len(value) == 1 else value
        raise BadInput(f"{where} must be {error}, not {scrub(repr(shown), []):.80}.") from None


def parse_given(given: Mapping[str, object], spell: Callable[[str], str]) -> dict[str, Any]:
    """Parse the user's settings. `spell` formats a setting's name for an error message."""
    for name in given.keys() - OPTIONS.keys():
        raise BadInput(f'There is no setting "{name}". {values.suggest(name, OPTIONS)}')
    return {
        name: parse_value(OPTIONS[name].parse, value, spell(name))
        for name, value in given.items()
        if value is not None
    }
