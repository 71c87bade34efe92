"""Estimates of a job's peak memory. docs/planning.md says how the formulas were fitted."""

from dataclasses import dataclass, field, replace

from ..models.architecture import Architecture
from ..models.checkpoint import VALUE_BYTES, Checkpoint
from ..models.model import Weights
from ..routes.resolve import ResolvedRoute
from ..routes.route import REFERENCE
from .kv_cache import trimmed_cache
from .target import Target

FLOAT32 = 4
_BYTES_PER_THREAD = 1 << 20
# ONNX Runtime's arena grows by doubling, and malloc keeps blocks too small for the next tensor.
SLACK = 2
_ROUNDING = 0.02  # Allocators round sizes up, to huge pages if those are enabled.
_CUDA_GRAPH_BYTES = 2 << 30


@dataclass(frozen=True)
class Workload:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    threads: int

    @property
    def chunk(self) -> int:
        return min(self.max_num_batched_tokens, self.max_model_len)


@dataclass
class Budget:
    """A job's estimated memory. The terms add up to `peak_bytes`, taken from the device's pool."""

    weights_bytes: int
    kv_bytes_per_token: int
    kv_bytes: int
    activation_bytes: int
    logits_bytes: int
    runtime_bytes: int = 0
    load_bytes: int = 0
    """The memory that loading needs beyond the memory that running needs later."""
    peak_bytes: int = field(init=False)
    host_bytes: int = 0
    """The RAM that the worker also needs when the model is on a discrete GPU."""

    def __post_init__(self) -> None:
        self.peak_bytes = self.runtime_bytes + self.weights_bytes + self.load_bytes + self.running

    @property
    def running(self) -> int:
        return self.kv_bytes + self.activation_bytes + self.logits_bytes


@dataclass(frozen=True)
class Job:
    """A model on a route and a device, with everything that its memory use depends on."""

    route: ResolvedRoute
    weights: Weights
    dtype: str
    workload: Workload
    target: Target

    @property
    def float_type(self) -> str:
        """The type of the job's floating-point values. A quantised model also has such values."""
        return self.dtype if self.dtype in VALUE_BYTES else self.weights.float_type

    @property
    def gpu_layers(self) -> int:
        """The layers on the GPU, on a route that can split them. The output layer counts as one."""
        layers, asked = self.weights.architecture.layers + 1, self.route.settings.gpu_layers
        if self.route.device.kind == "cpu":
            return 0
        return layers if asked is None else min(asked, layers)

    @property
    def is_calibrated(self) -> bool:
        """Whether the job runs on an x86 Linux CPU, where the budgets were fitted."""
        route, settings = self.route, self.route.settings
        is_foreign = route.interpreter and route.interpreter.is_foreign
        is_linux = self.target.is_x86_linux and not is_foreign
        return route.uses_cpu_provider and is_linux and not (settings.genai or settings.compile)


def model_budget(job: Job) -> Budget:
    """Return what a plain decode loop needs for the model. A backend adjusts these terms."""
    sizes, workload = job.weights.architecture, job.workload
    context, chunk, sequences = workload.max_model_len, workload.chunk, workload.max_num_seqs
    value_bytes = VALUE_BYTES[job.float_type]
    return Budget(
        weights_bytes=job.weights.bytes_as(job.float_type),
        kv_bytes_per_token=sizes.kv_bytes_per_token(value_bytes),
        kv_bytes=trimmed_cache(sizes, value_bytes, context, chunk) * sequences,
        activation_bytes=SLACK
        * (step_bytes(sizes, chunk) + attention_bytes(sizes, chunk, context)),
        logits_bytes=SLACK * sizes.vocabulary * FLOAT32 * sequences,
    )


def with_overheads(
    job: Job,
    budget: Budget,
    load_copy: int = 0,
    library_bytes: int = 0,
    loads_through_ram: bool = True,
) -> Budget:
    """Add the runtime's own memory to the model's, and split it between a GPU and RAM.

    `load_copy` exists only while the model loads. `library_bytes` adds to the route's reserve.
    `loads_through_ram` means that the whole model is built in RAM and then moved to the device.
    """
    route, kind = job.route, job.route.device.kind
    reserve = route.spec.runtime_reserve + library_bytes
    if route.uses_cpu_provider and not job.is_calibrated:
        reserve *= 2  # The CPU routes' reserves have little margin.
    runtime = reserve + job.workload.threads * _BYTES_PER_THREAD
    runtime += int(_ROUNDING * (budget.weights_bytes + budget.kv_bytes))
    graphs = _CUDA_GRAPH_BYTES if route.settings.cuda_graphs else 0
    if kind != "cpu" and loads_through_ram:
        load_copy += budget.weights_bytes
    if kind != "gpu_discrete":
        loading = max(0, load_copy - budget.running)
        return replace(budget, runtime_bytes=runtime + graphs, load_bytes=loading)
    offloaded = min(route.settings.cpu_offload or 0, budget.weights_bytes)
    return replace(
        budget,
        weights_bytes=budget.weights_bytes - offloaded,
        runtime_bytes=reserve // 2 + graphs,  # The driver's context and the kernels' workspaces.
        host_bytes=runtime + load_copy + offloaded,
    )


def graph_bytes(stored: int, inputs: int, runtime_reserve: int) -> int:
    """Return a lower bound for a graph's memory. Activations are unknown before it runs."""
    return runtime_reserve + 2 * stored + 4 * inputs


def reference_bytes(
    checkpoint: Checkpoint, tokens: int, scored_tokens: int, layer_by_layer: bool = False
) -> int:
    """Return the memory for one float32 pass in transformers, with the mapped checkpoint."""
    sizes = checkpoint.architecture
    weights = checkpoint.bytes_as("float32") + checkpoint.stored_bytes
    if layer_by_layer:
        largest = max(sizes.embedding_values, checkpoint.parameters // sizes.layers)
        weights = SLACK * largest * FLOAT32
    step = step_bytes(sizes, tokens) + attention_bytes(sizes, tokens, tokens)
    return REFERENCE.runtime_reserve + weights + step + scored_tokens * sizes.vocabulary * FLOAT32


def step_bytes(sizes: Architecture, tokens: int) -> int:
    """Return the size of one layer's activations for a chunk. All layers reuse this memory."""
    width = max(sizes.hidden_size, sizes.heads * sizes.head_dim)
    return tokens * (3 * sizes.intermediate_size + 6 * width) * FLOAT32


def attention_bytes(sizes: Architecture, tokens: int, context: int) -> int:
    """Return the size of one layer's attention scores plus a copy of its keys and values."""
    copied = max((layer.expanded_values for layer in sizes.attention), default=0)
    return context * (sizes.heads * tokens + copied) * FLOAT32
