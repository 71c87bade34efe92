"""Measure placement from llama.cpp's own schedule of a real decode step."""

from ...models.gguf.weights import GgufWeights
from ...models.graphs.work import NodeWork
from ...routes.resolve import ResolvedRoute
from ...sessions.placement import Placement, Split, weigh_split
from .log import ScheduledNode

STEP_CONTEXT = 4
"""The tokens that the measured step attends to."""

_BACKEND_LETTERS, _NAME_LETTERS = 5, 20
_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")


def measure_schedule(
    route: ResolvedRoute, weights: GgufWeights, nodes: list[ScheduledNode]
) -> Placement:
    """Return the share of the step's multiply-adds that the route's backend ran."""
    provider, sizes = route.spec.provider, weights.architecture
    assert provider
    blank = Placement(provider.name, route.emulated)
    # A weight and its bias can have the same short name. The larger tensor comes last.
    tensors = sorted(weights.tensors.values(), key=lambda it: it.values)
    by_name = {tensor.name[:_NAME_LETTERS]: tensor for tensor in tensors}
    active_experts = weights.metadata.get(f"{weights.family}.expert_used_count", 1)
    attention = sizes.heads * sizes.head_dim * STEP_CONTEXT
    own = tuple(name[:_BACKEND_LETTERS] for name in (provider.name, *provider.aliases))
    split, products = Split([], []), 0
    for node in nodes:
        work = {"FLASH_ATTN": 2 * attention, "MUL_MAT": attention}.get(node.op, 0)
        if node.op in _PRODUCTS and (tensor := by_name.get(node.weight or "")):
            products, work = products + 1, tensor.values
            if node.op == "MUL_MAT_ID":
                work = work // tensor.shape[0] * active_experts
        side = split.on_device if node.backend.startswith(own) else split.on_cpu
        side.append(NodeWork(node.op, node.op, work))
    if products <= sizes.layers:  # Each layer has a product, and so has the output.
        reason = f"llama.cpp's schedule has {products} matrix products for {sizes.layers} layers"
        return blank.unmeasured(reason)
    return weigh_split(blank, split, route)
