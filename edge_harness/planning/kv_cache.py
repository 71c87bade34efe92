"""What each runtime really allocates for one sequence's cache."""

import math
from collections import Counter

from ..models.architecture import Architecture, Attention

_VLLM_BLOCK_TOKENS = 128  # Its largest default, which is the CPU's.
_VLLM_STATE_BLOCKS = 3  # With prefix caching, a state is copied as it crosses into a new block.


def whole_cache(sizes: Architecture, value_bytes: int, context: int) -> int:
    """An ONNX decoder's buffers are as long as the context, in sliding layers too."""
    return sizes.kv_bytes_per_token(value_bytes) * context + sizes.linear_layers * sizes.state_bytes


def trimmed_cache(sizes: Architecture, value_bytes: int, context: int, chunk: int) -> int:
    """transformers keeps a sliding layer's window and the latest chunk."""
    values = sum(layer.values * _kept(layer, context, chunk) for layer in sizes.attention)
    return values * value_bytes + sizes.linear_layers * sizes.state_bytes


def paged_cache(
    sizes: Architecture, value_bytes: int, context: int, chunk: int, sequences: int
) -> int:
    """vLLM's one pool, for all sequences. Its pages, and its groups of layers, are equal."""
    token_bytes = max((layer.values for layer in sizes.attention), default=1) * value_bytes
    state_tokens = sizes.state_bytes / token_bytes if sizes.linear_layers else 1
    block = _round_up(state_tokens, _VLLM_BLOCK_TOKENS)
    # Two chunks can be on their way at once, and a window can start in the middle of a block.
    kinds = [
        (count, math.ceil(_kept(layer, context, 2 * chunk) / block) + bool(layer.window))
        for layer, count in Counter(sizes.attention).items()
    ]
    kinds += [(sizes.linear_layers, _VLLM_STATE_BLOCKS)] * bool(sizes.linear_layers)
    counts = [count for count, _ in kinds] or [1]
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    pages = sum(_round_up(count, group) * blocks for count, blocks in kinds)
    return (pages * sequences + group) * block * token_bytes  # One block is never filled.


def _kept(layer: Attention, context: int, in_flight: int) -> int:
    return min(context, layer.window - 1 + in_flight) if layer.window else context


def _round_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step
