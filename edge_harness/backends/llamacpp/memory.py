"""llama.cpp's memory model. docs/gguf.md says how it was fitted."""

import math
from dataclasses import replace

import gguf

from ...config.dtypes import gguf_type
from ...config.settings import Settings
from ...models.gguf.header import GgufTensor
from ...models.gguf.weights import GgufWeights
from ...planning.budget import FLOAT32, Budget, Job, attention_bytes, step_bytes
from ...routes.route import MIB

_CELLS = 256  # The KV cache grows in steps of this many tokens.
_BYTES_PER_WORD = 384  # The tokenizer's tables, for each token of the vocabulary.
_BYTES_PER_CANDIDATE = 32  # A slot's logits, and its sampler's copies of them.
_BYTES_PER_THREAD = 3 * MIB
_MASK_BYTES = 6  # The attention mask exists in float32 and in float16.
_ROUNDING = 0.02
# On x86, llama.cpp rearranges these types for its AVX kernels.
_REPACKED_ON_X86 = ("Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4")


def llama_budget(job: Job, weights: GgufWeights) -> Budget:
    sizes, workload = weights.architecture, job.workload
    first_on_gpu = sizes.layers + 1 - job.gpu_layers  # The last layers are offloaded first.
    on_cpu, on_gpu = (
        _model_bytes(job, weights, layers)
        for layers in (range(-1, first_on_gpu), range(first_on_gpu, sizes.layers + 1))
    )
    reserve = job.route.spec.runtime_reserve
    if job.route.uses_cpu_provider and not job.is_calibrated:
        reserve *= 2  # The CPU route's reserve has little margin.
    runtime = reserve + sizes.vocabulary * _BYTES_PER_WORD + workload.threads * _BYTES_PER_THREAD
    matrices = [it for it in weights.tensors.values() if it.layer is not None]
    # BLAS multiplies a float32 copy of one matrix at a time.
    widened = max(math.prod(it.shape[-2:]) for it in matrices) * FLOAT32
    step = step_bytes(sizes, workload.chunk) + workload.chunk * _cells(job) * _MASK_BYTES
    host = replace(
        on_cpu,
        activation_bytes=step + widened * bool(first_on_gpu),
        logits_bytes=sizes.vocabulary * _BYTES_PER_CANDIDATE * workload.max_num_seqs,
        runtime_bytes=runtime + int(_ROUNDING * on_cpu.peak_bytes),
    )
    if job.route.device.kind == "cpu":
        return host
    # A GPU allocates for the worst step: logits for every token, or no flash attention.
    logits = workload.chunk * sizes.vocabulary * FLOAT32
    step += max(logits, attention_bytes(sizes, workload.chunk, _cells(job)))
    if first_on_gpu:  # A long prompt's products run on the GPU, with a copy of their weights.
        step += max(it.stored_bytes for it in weights.tensors.values())
    device = replace(on_gpu, activation_bytes=step, runtime_bytes=reserve // 2)
    upload = max(it.stored_bytes for it in weights.tensors.values())
    if job.target.device.kind == "gpu_discrete":
        return replace(device, host_bytes=host.peak_bytes + upload)
    return Budget(
        weights_bytes=host.weights_bytes + device.weights_bytes,
        kv_bytes_per_token=host.kv_bytes_per_token,
        kv_bytes=host.kv_bytes + device.kv_bytes,
        activation_bytes=host.activation_bytes + device.activation_bytes,
        logits_bytes=host.logits_bytes,
        runtime_bytes=host.runtime_bytes,
        load_bytes=upload,
    )


def cache_block(settings: Settings) -> tuple[int, int]:
    """Return the values and the bytes in one block of the KV cache's type."""
    kind = gguf.GGMLQuantizationType[gguf_type(settings.kv_dtype or "float16").upper()]
    return gguf.GGML_QUANT_SIZES[kind]


def _model_bytes(job: Job, weights: GgufWeights, layers: range) -> Budget:
    """Return the weights and the caches of some layers. The input is layer -1."""
    sizes, workload = weights.architecture, job.workload
    stored = sum(
        it.stored_bytes for it in weights.tensors.values() if _layer(it, weights) in layers
    )
    embedding = weights.tensors["token_embd.weight"]
    is_repacked = embedding.type in _REPACKED_ON_X86 or not job.target.is_x86_linux
    if sizes.tied_embeddings and sizes.layers in layers and (-1 not in layers or is_repacked):
        stored += embedding.stored_bytes  # The output layer gets a copy of its own.
    block_values, block_bytes = cache_block(job.route.settings)
    values = sum(
        layer.values * _cells(job, layer.window)
        for number, layer in zip(weights.attention_layers, sizes.attention, strict=True)
        if number in layers
    )
    has_a_block = any(number in layers for number in range(sizes.layers))
    states = sizes.linear_layers * sizes.state_bytes * has_a_block
    return Budget(
        weights_bytes=stored,
        kv_bytes_per_token=sizes.kv_bytes_per_token(block_bytes) // block_values,
        kv_bytes=(values * block_bytes // block_values + states) * workload.max_num_seqs,
        activation_bytes=0,
        logits_bytes=0,
    )


def _layer(tensor: GgufTensor, weights: GgufWeights) -> int:
    last = weights.architecture.layers
    if tensor.layer is not None:
        return min(tensor.layer, last)
    return last if tensor.name.startswith("output") else -1


def _cells(job: Job, window: int | None = None) -> int:
    """Return the tokens that one sequence's cache has room for."""
    context = job.workload.max_model_len
    tokens = min(context, window + job.workload.chunk) if window else context
    return math.ceil(tokens / _CELLS) * _CELLS
