"""vLLM's memory model."""

import math
from collections import Counter
from dataclasses import replace

from ...models.architecture import Architecture
from ...models.checkpoint import VALUE_BYTES, Checkpoint
from ...planning.budget import SLACK, Budget, Job, model_budget, step_bytes, with_overheads
from ...planning.kv_cache import kept_tokens
from ..pytorch.memory import cuda_library_bytes

_BLOCK_TOKENS = 128  # vLLM's largest default block size, used on the CPU.
_STATE_BLOCKS = 3  # With prefix caching, a state is copied as it crosses into a new block.


def vllm_budget(job: Job, checkpoint: Checkpoint) -> Budget:
    sizes, workload = checkpoint.architecture, job.workload
    shape = workload.max_model_len, workload.chunk, workload.max_num_seqs
    budget = replace(
        model_budget(job),
        kv_bytes=paged_cache(sizes, VALUE_BYTES[job.float_type], *shape),
        activation_bytes=SLACK * step_bytes(sizes, workload.chunk),
    )
    shard = checkpoint.largest_file_bytes  # vLLM maps one shard at a time.
    return with_overheads(job, budget, shard, cuda_library_bytes(job), loads_through_ram=False)


def paged_cache(
    sizes: Architecture, value_bytes: int, context: int, chunk: int, sequences: int
) -> int:
    """Return the size in bytes of vLLM's KV cache pool, which all sequences share.

    All pages have the same size, and all layer groups have the same number of layers.
    """
    token_bytes = max((layer.values for layer in sizes.attention), default=1) * value_bytes
    state_tokens = sizes.state_bytes / token_bytes if sizes.linear_layers else 1
    block = _round_up(state_tokens, _BLOCK_TOKENS)
    # Two chunks can be in flight at once, and a sliding window can start in the middle of a block.
    kinds = [
        (count, math.ceil(kept_tokens(layer, context, 2 * chunk) / block) + bool(layer.window))
        for layer, count in Counter(sizes.attention).items()
    ]
    kinds += [(sizes.linear_layers, _STATE_BLOCKS)] * bool(sizes.linear_layers)
    counts = [count for count, _ in kinds] or [1]
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    pages = sum(_round_up(count, group) * blocks for count, blocks in kinds)
    return (pages * sequences + group) * block * token_bytes  # vLLM keeps one block empty.


def _round_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step
