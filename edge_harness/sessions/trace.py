"""Measure placement from a trace of the operators that a real step ran."""

from ..models.graphs.work import NodeWork
from ..routes.resolve import ResolvedRoute
from ..worker.wire.evidence import Trace
from .placement import Placement, Split, weigh_split


def measure_trace(route: ResolvedRoute, trace: Trace, layers: int = 0) -> Placement:
    """Return the placement that an operator trace shows.

    Each of a decoder's `layers` has at least one matrix product. A trace with fewer products missed
    the real work, so the placement is then unmeasured.
    """
    assert route.spec.provider
    name = route.spec.provider.name
    names = {name, *route.spec.provider.aliases}
    blank = Placement(name, route.emulated)
    if not trace.operators:
        return blank.unmeasured("the runtime gave no trace of a real step")
    if (products := sum(each.multiply_adds != 0 for each in trace.operators)) < layers:
        return blank.unmeasured(f"the trace has {products} matrix products for {layers} layers")
    split = Split([], [])
    for each in trace.operators:
        on_device = each.device in names and each.op not in trace.fallbacks
        node = NodeWork(each.op, each.op, each.multiply_adds, each.dtype)
        (split.on_device if on_device else split.on_cpu).append(node)
    # A fallback inside another operator is not in the trace, so its share of the work is unknown.
    for op in trace.fallbacks.keys() - {each.op for each in trace.operators}:
        split.on_cpu.append(NodeWork(op, op, None if trace.fallbacks[op] else 0))
    return weigh_split(blank, split, route)
