"""Measure placement from a trace of the operators that a real step ran."""

from ..models.graphs.work import NodeWork
from ..routes.resolve import ResolvedRoute
from ..worker.wire.evidence import Trace
from .placement import Placement, Split, weigh_split


def measure_trace(route: ResolvedRoute, trace: Trace, layers: int = 0) -> Placement:
    """A decoder of `layers` has a product in each. A trace with fewer missed the real work."""
    assert route.spec.provider
    name = route.spec.provider.name
    ours = {name, *route.spec.provider.aliases}
    blank = Placement(name, route.emulated)
    if not trace.operators:
        return blank.unmeasured("the runtime gave no trace of a real step")
    if (products := sum(each.multiply_adds != 0 for each in trace.operators)) < layers:
        return blank.unmeasured(
            f"the trace holds only {products} matrix products for {layers} layers"
        )
    split = Split([], [])
    for each in trace.operators:
        there = each.device in ours and each.op not in trace.fallbacks
        node = NodeWork(each.op, each.op, each.multiply_adds, each.dtype)
        (split.on_device if there else split.on_cpu).append(node)
    # One that ran inside another operator is not in the trace, so its share is unknown.
    for op in trace.fallbacks.keys() - {each.op for each in trace.operators}:
        split.on_cpu.append(NodeWork(op, op, None if trace.fallbacks[op] else 0))
    return weigh_split(blank, split, route)
