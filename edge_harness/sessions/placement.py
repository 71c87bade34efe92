"""The share of a model's work that ran on the route's device, weighted by multiply-adds."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from ..models.graphs.work import NodeWork
from ..routes.resolve import ResolvedRoute

_UNUSUAL_TYPES = ("float64", "string", "complex64", "complex128")


@dataclass(frozen=True)
class CpuOp:
    """An operator type that ran on the CPU, with its number of nodes."""

    op: str
    count: int
    multiply_adds: int | None = None
    cause: str | None = None
    """The likely reason that the operator ran on the CPU, if known."""
    dtype: str | None = None

    def __str__(self) -> str:
        unusual = f"{self.dtype} " if self.dtype in _UNUSUAL_TYPES else ""
        return f"{self.count} {unusual}{self.op}" + (f" ({self.cause})" if self.cause else "")


@dataclass(frozen=True)
class Placement:
    """The measured share of a model's work that ran on the provider's device."""

    provider: str
    emulated: bool
    fraction: float | None = None
    """The share of the work on the device. None means unmeasured, and `reason` says why."""
    basis: str | None = None
    """What the share counts: "compute", "nodes" or "time"."""
    node_fraction: float | None = None
    compute_fraction: float | None = None
    nodes: int | None = None
    device_nodes: int | None = None
    cpu_ops: list[CpuOp] = field(default_factory=list)
    """The operators that ran on the CPU, heaviest first."""
    reason: str | None = None

    def __str__(self) -> str:
        if self.fraction is None:
            return f"not measured: {self.reason}"
        text = f"{self.fraction:.1%} of {self.basis} on {self.provider}"
        text += " (emulated)" if self.emulated else ""
        if self.cpu_ops:
            text += f"; on the CPU: {', '.join(map(str, self.cpu_ops[:4]))}"
            text += ", and more" if self.cpu_ops[4:] else ""
        return text

    def is_at_least(self, share: float) -> bool:
        """Return whether at least `share` ran on the device. A share of zero never passes."""
        return self.fraction is not None and self.fraction > 0 and self.fraction >= share

    def unmeasured(self, reason: str) -> "Placement":
        return replace(self, fraction=None, basis=None, compute_fraction=None, reason=reason)


@dataclass(frozen=True)
class Split:
    """The graph's nodes, by where they ran. Nodes that the runtime removed are in neither list."""

    on_device: list[NodeWork]
    on_cpu: list[NodeWork]


def weigh_split(
    blank: Placement, split: Split, route: ResolvedRoute, opset: int | None = None
) -> Placement:
    """Return `blank` with the split's share of work on the device and its CPU operators."""
    return replace(_by_work(blank, split), cpu_ops=_cpu_ops(split.on_cpu, route, opset))


def _by_work(blank: Placement, split: Split) -> Placement:
    count = len(split.on_device) + len(split.on_cpu)
    if not count:
        return blank.unmeasured("the runtime's nodes cannot be matched with the graph's")
    share = len(split.on_device) / count
    seen = replace(blank, node_fraction=share, nodes=count, device_nodes=len(split.on_device))
    device, cpu = (
        [node.multiply_adds for node in nodes if node.multiply_adds != 0]
        for nodes in (split.on_device, split.on_cpu)
    )
    if not device and not cpu:
        return replace(seen, fraction=share, basis="nodes")
    if device and cpu and None in device + cpu:
        return seen.unmeasured("the graph is split, and some nodes' multiply-adds are unknown")
    total = sum(filter(None, device + cpu))
    share = sum(filter(None, device)) / total if device and cpu else float(bool(device))
    return replace(seen, fraction=share, basis="compute", compute_fraction=share)


def _cpu_ops(nodes: list[NodeWork], route: ResolvedRoute, opset: int | None) -> list[CpuOp]:
    by_op: dict[str, list[NodeWork]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: -(node.multiply_adds or 0)):
        by_op[node.op].append(node)
    ops = []
    for op, group in by_op.items():
        costs = [node.multiply_adds for node in group]
        work = None if None in costs else sum(filter(None, costs))
        ops.append(CpuOp(op, len(group), work, _cause(group[0], route, opset), group[0].dtype))
    return sorted(
        ops, key=lambda it: (it.multiply_adds is not None, -(it.multiply_adds or 0), -it.count)
    )


def _cause(node: NodeWork, route: ResolvedRoute, opset: int | None) -> str | None:
    assert route.spec.provider
    opsets, on_npu = route.spec.provider.opsets, route.device.kind == "npu"
    if node.dtype in _UNUSUAL_TYPES:
        return "the device does not support this data type"
    if opset and opset not in opsets:
        return f"opset {opset}; export at opset {min(max(opset, opsets[0]), opsets[-1])}"
    if on_npu and not node.is_static:
        return "a free dimension; export with static shapes"
    if on_npu and node.multiply_adds != 0 and not node.is_quantised:
        return "not quantised; export as A16W8 QDQ"
    return None
