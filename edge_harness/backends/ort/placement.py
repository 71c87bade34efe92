"""How much of a graph's work ran on the route's device.

The assignment says which provider took each node, multiply-adds say what each node is worth, and
the profile of a real run must show that the provider executed. Counting nodes or profile events
instead would mislead: a provider fuses many nodes into one event, and one MatMul can outweigh all.
"""

from collections import defaultdict
from dataclasses import replace

from ...models.graphs.work import NodeWork
from ...routes.resolve import ResolvedRoute
from ...sessions.placement import CpuOp, Placement, Split, weigh_split
from ...worker.wire.evidence import Evidence, Kernel
from .evidence import read_vendor_report, split_by_assignment, split_by_report


def measure_placement(
    route: ResolvedRoute, evidence: Evidence, work: list[NodeWork], opset: int | None = None
) -> Placement:
    provider = route.spec.provider
    assert provider
    ours, blank = {provider.name, *provider.aliases}, Placement(provider.name, route.emulated)
    if not evidence.kernels:
        return blank.unmeasured("the runtime gave no profile of a real run")
    executed = any(kernel.provider in ours for kernel in evidence.kernels)
    nodes, report = evidence.assignment, read_vendor_report(evidence.report)
    taken = sum(node.provider in ours for node in nodes or ())
    if taken and not executed:
        return blank.unmeasured(f"it took {taken} nodes, but the profile shows it running none")

    # A report can outlive the session that wrote it, so it counts only if this one executed.
    if report and executed:
        split = split_by_report(work, report)
        if not (split.on_device or split.on_cpu):
            return replace(
                blank, fraction=(share := report.npu_share()), basis="nodes", node_fraction=share
            )
    elif nodes and work:
        everywhere = taken == len(nodes)
        split = split_by_assignment(work, nodes, ours)
        if not (split.on_device or split.on_cpu) and (everywhere or not taken):
            split = Split(work, []) if everywhere else Split([], work)
    else:
        split = None
    if split:
        seen = weigh_split(blank, split, route, opset)
    else:
        seen = _by_time(blank, evidence.kernels, ours)
    if provider.needs_confirmation and seen.fraction and not (report or evidence.submissions):
        return seen.unmeasured(
            f"ONNX Runtime credits it with {seen.fraction:.1%} of {seen.basis}, but it can run "
            "that on the CPU, and neither its own report nor xrt-smi confirms the NPU"
        )
    return seen


def _by_time(blank: Placement, kernels: list[Kernel], ours: set[str]) -> Placement:
    total_s = sum(kernel.seconds for kernel in kernels)
    if not total_s:
        return blank.unmeasured("the runtime's profile holds no times")
    device_s = sum(kernel.seconds for kernel in kernels if kernel.provider in ours)
    by_op: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        if kernel.provider not in ours:
            by_op[kernel.op].append(kernel)
    slowest = sorted(by_op, key=lambda op: -sum(kernel.seconds for kernel in by_op[op]))
    left = [CpuOp(op, len({kernel.name for kernel in by_op[op]})) for op in slowest]
    return replace(blank, fraction=device_s / total_s, basis="time", cpu_ops=left)
