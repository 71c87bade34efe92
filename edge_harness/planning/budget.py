"""How much memory a job can take at its peak. docs/planning.md says how these were fitted."""

from dataclasses import dataclass, field, replace

from ..models.architecture import Architecture
from ..models.checkpoint import VALUE_BYTES, Checkpoint
from ..models.decoder import ExportedDecoder
from ..routes.interpreters.inspections import installed
from ..routes.resolve import ResolvedRoute
from ..routes.route import EXPORTER, REFERENCE
from .kv_cache import paged_cache, trimmed_cache, whole_cache
from .target import Target

_FLOAT32 = 4
_INT4 = 0.5 + _FLOAT32 / 32  # It has a scale for every 32 weights,
_INT4_PACKING = 0.2  # and ONNX Runtime adds a sum beside each scale.
_BYTES_A_THREAD = 1 << 20
# ONNX Runtime's arena grows by doubling, and malloc keeps blocks too small for the next tensor.
_SLACK = 2
_ROUNDING = 0.02  # Allocators round up, to huge pages where those are on.
_CUDA_GRAPH_BYTES = 2 << 30
_CUDA_BUILD_BYTES = 1 << 30  # PyTorch loads CUDA's libraries even to run on the CPU.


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
    """Its terms add up to `peak_bytes`, which is taken from the device's pool."""

    weights_bytes: int
    kv_bytes_per_token: int
    kv_bytes: int
    activation_bytes: int
    logits_bytes: int
    runtime_bytes: int = 0
    load_bytes: int = 0
    """What loading needs beyond the room that running takes later."""
    peak_bytes: int = field(init=False)
    host_bytes: int = 0
    """With a discrete GPU, what its worker takes in RAM besides."""

    def __post_init__(self) -> None:
        self.peak_bytes = self.runtime_bytes + self.weights_bytes + self.load_bytes + self.running

    @property
    def running(self) -> int:
        return self.kv_bytes + self.activation_bytes + self.logits_bytes


def engine_budget(
    route: ResolvedRoute,
    weights: Checkpoint | ExportedDecoder,
    dtype: str,
    workload: Workload,
    target: Target,
    growing_cache: bool = False,
) -> Budget:
    """There is one even for a model that the route does not take, to show its size."""
    is_as_measured = _is_as_measured(route, target)
    if isinstance(weights, Checkpoint) and (route.spec.backend != "ort" or weights.quantisation):
        budget, copy = _in_pytorch(route, weights, dtype, workload)
    else:
        budget, copy = _in_onnx_runtime(
            route, weights, dtype, workload, growing_cache, is_as_measured
        )
    reserve, kind = _reserve(route, is_as_measured), route.device.kind
    runtime = reserve + workload.threads * _BYTES_A_THREAD
    runtime += int(_ROUNDING * (budget.weights_bytes + budget.kv_bytes))
    graphs = _CUDA_GRAPH_BYTES if route.settings.cuda_graphs else 0
    if kind != "cpu" and route.spec.backend != "vllm":
        copy += budget.weights_bytes  # The whole model is made in RAM, and then moved.
    if kind != "gpu_discrete":
        return replace(
            budget, runtime_bytes=runtime + graphs, load_bytes=max(0, copy - budget.running)
        )
    offloaded = min(route.settings.cpu_offload or 0, budget.weights_bytes)
    return replace(
        budget,
        weights_bytes=budget.weights_bytes - offloaded,
        runtime_bytes=reserve // 2 + graphs,  # The driver's context and the kernels' workspaces.
        host_bytes=runtime + copy + offloaded,
    )


def _in_pytorch(
    route: ResolvedRoute, checkpoint: Checkpoint, dtype: str, workload: Workload
) -> tuple[Budget, int]:
    """The cost in transformers or vLLM, and the copy that exists while the model loads."""
    sizes, context, chunk = checkpoint.architecture, workload.max_model_len, workload.chunk
    floats = dtype if dtype in VALUE_BYTES else checkpoint.dtype
    value_bytes, sequences = VALUE_BYTES[floats], workload.max_num_seqs
    loaded, step = checkpoint.bytes_as(floats), _step_bytes(sizes, chunk)
    if route.spec.backend == "vllm":
        cache = paged_cache(sizes, value_bytes, context, chunk, sequences)
        activations = _SLACK * step
        copy = checkpoint.largest_file_bytes  # It maps one shard at a time.
    else:
        cache = trimmed_cache(sizes, value_bytes, context, chunk) * sequences
        # Each step copies the cache into longer tensors, and malloc keeps some of the old ones.
        activations = _SLACK * (step + _attention_bytes(sizes, chunk, context)) + cache // 2
        # It runs on the mapped file itself, unless it has to convert weights or to fuse experts.
        is_as_stored = (floats, loaded) == (checkpoint.dtype, checkpoint.stored_bytes)
        copy = 0 if is_as_stored and not sizes.has_experts else checkpoint.stored_bytes
    budget = Budget(
        weights_bytes=loaded,
        kv_bytes_per_token=sizes.kv_bytes_per_token(value_bytes),
        kv_bytes=cache,
        activation_bytes=activations,
        logits_bytes=_SLACK * sizes.vocabulary * _FLOAT32 * sequences,
    )
    return budget, copy


def _in_onnx_runtime(
    route: ResolvedRoute,
    weights: Checkpoint | ExportedDecoder,
    dtype: str,
    workload: Workload,
    growing_cache: bool,
    is_as_measured: bool,
) -> tuple[Budget, int]:
    """The same for a graph. A checkpoint is costed as its export will be."""
    sizes, context, chunk = weights.architecture, workload.max_model_len, workload.chunk
    weight_bytes = _INT4 if dtype == "int4" else VALUE_BYTES.get(dtype, _FLOAT32)
    copy = embedding = int(sizes.embedding_values * weight_bytes)
    if isinstance(weights, Checkpoint):
        rotary_tables = sizes.context_limit * sizes.head_dim * _FLOAT32
        stored = int(weights.parameters * weight_bytes) + weights.packed_bytes + rotary_tables
        on_cpu = route.spec.export_target == "cpu"
        value_bytes, logit_rows = VALUE_BYTES.get(dtype, _FLOAT32 if on_cpu else 2), 1
    else:
        stored, value_bytes = weights.stored_bytes, weights.kv_value_bytes
        logit_rows = chunk if weights.logits_for_every_token else 1
        growing_cache |= not weights.layout.shares_cache
        copy += weights.graph.stat().st_size  # Weights in this file are held twice as it is parsed.
    if dtype == "int4":  # The mapped embedding stays, too.
        stored += int(stored * _INT4_PACKING) + embedding
    # A growing cache is copied at each step, so its past and its present are held together.
    caches = workload.max_num_seqs * (2 * _SLACK if growing_cache else 1)
    # Where it was measured, its attention works in tiles and never holds a row of scores.
    is_tiled = is_as_measured and not growing_cache
    attention = 0 if is_tiled else _attention_bytes(sizes, chunk, context)
    budget = Budget(
        # A tied embedding is stored once, but the head takes a copy in another order.
        weights_bytes=stored + (embedding if sizes.tied_embeddings else 0),
        kv_bytes_per_token=sizes.kv_bytes_per_token(value_bytes),
        kv_bytes=whole_cache(sizes, value_bytes, context) * caches,
        activation_bytes=_SLACK * (_step_bytes(sizes, chunk) + attention),
        logits_bytes=_SLACK * logit_rows * sizes.vocabulary * _FLOAT32 * workload.max_num_seqs,
    )
    return budget, copy


def _reserve(route: ResolvedRoute, is_as_measured: bool) -> int:
    """The CPU routes' reserves are tight, so they grow wherever the measurement does not apply."""
    reserve, python = route.spec.runtime_reserve, route.interpreter
    if not route.uses_cpu_provider:
        return reserve
    if route.spec.backend != "ort" and python and installed(python, "torch/lib/*torch_cuda*"):
        reserve += _CUDA_BUILD_BYTES
    return reserve if is_as_measured else 2 * reserve


def _is_as_measured(route: ResolvedRoute, target: Target) -> bool:
    is_foreign = route.interpreter and route.interpreter.is_foreign
    is_linux = target.is_x86_linux and not is_foreign
    return (
        route.uses_cpu_provider
        and is_linux
        and not (route.settings.genai or route.settings.compile)
    )


def graph_bytes(stored: int, inputs: int, runtime_reserve: int) -> int:
    """A graph's activations are not known before it runs, so this is a floor, not a bound."""
    return runtime_reserve + 2 * stored + 4 * inputs


def export_bytes(checkpoint: Checkpoint, dtype: str) -> int:
    """The builder holds the checkpoint and a float32 graph; quantising takes another copy."""
    copies = 2.5 if dtype == "int4" else 1.5
    return EXPORTER.runtime_reserve + int(checkpoint.bytes_as("float32") * copies)


def reference_bytes(checkpoint: Checkpoint, tokens: int, judged_tokens: int) -> int:
    """One float32 pass in transformers, whose weights are converted from a mapped copy."""
    sizes = checkpoint.architecture
    weights = checkpoint.bytes_as("float32") + checkpoint.stored_bytes
    step = _step_bytes(sizes, tokens) + _attention_bytes(sizes, tokens, tokens)
    return REFERENCE.runtime_reserve + weights + step + judged_tokens * sizes.vocabulary * _FLOAT32


def _step_bytes(sizes: Architecture, tokens: int) -> int:
    """One layer's values for a chunk; the layers reuse that room in turn."""
    width = max(sizes.hidden_size, sizes.heads * sizes.head_dim)
    return tokens * (3 * sizes.intermediate_size + 6 * width) * _FLOAT32


def _attention_bytes(sizes: Architecture, tokens: int, context: int) -> int:
    """One layer's scores, and a copy of its keys and values."""
    copied = max((layer.expanded_values for layer in sizes.attention), default=0)
    return context * (sizes.heads * tokens + copied) * _FLOAT32
