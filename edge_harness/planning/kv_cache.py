"""The size of one sequence's KV cache."""

from ..models.architecture import Architecture
from ..models.architecture.cache import Attention


def trimmed_cache(sizes: Architecture, value_bytes: int, context: int, chunk: int) -> int:
    """Return the cache size in bytes. A sliding layer keeps its window and the latest chunk."""
    values = sum(layer.values * kept_tokens(layer, context, chunk) for layer in sizes.attention)
    return values * value_bytes + sizes.linear_layers * sizes.state_bytes


def kept_tokens(layer: Attention, context: int, in_flight: int) -> int:
    return min(context, layer.window - 1 + in_flight) if layer.window else context
