"""Measure how much of an ONNX graph's work ran on the route's device.

The assignment shows which provider took each node, and multiply-adds give each node's weight. The
profile of a real run must confirm that the provider executed. Counting nodes or profile events
would mislead: a provider fuses many nodes into one event, and one MatMul can outweigh all other
nodes.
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
    names, blank = {provider.name, *provider.aliases}, Placement(provider.name, route.emulated)
    if not evidence.kernels and evidence.assignment == []:
        reason = "the runtime folded the graph to constants, so there is nothing to run"
        return replace(blank, nodes=0).unmeasured(reason)
    if not evidence.kernels:
        return blank.unmeasured("the runtime gave no profile of a real run")
    executed = any(kernel.provider in names for kernel in evidence.kernels)
    nodes, report = evidence.assignment, read_vendor_report(evidence.report)
    taken = sum(node.provider in names for node in nodes or ())
    if taken and not executed:
        return blank.unmeasured(f"the provider took {taken} nodes, but ran none of them")
    if evidence.submissions and not (executed or nodes):
        # The profile lists the operators of a custom operator library under the CPU provider.
        return blank.unmeasured("the NPU received commands, but the profile does not show for what")

    # A report may be left from an earlier session, so use it only if the provider ran in this one.
    if report and executed:
        if unknown := report.unknown_devices():
            return blank.unmeasured(f"VitisAI's report names an unknown device, {unknown[0]!r:.40}")
        split = split_by_report(work, report)
        if not (split.on_device or split.on_cpu):
            share = report.npu_share()
            return replace(blank, fraction=share, basis="nodes", node_fraction=share)
    elif nodes and work:
        everywhere = taken == len(nodes)
        split = split_by_assignment(work, nodes, names)
        if not (split.on_device or split.on_cpu) and (everywhere or not taken):
            split = Split(work, []) if everywhere else Split([], work)
    else:
        split = None
    if split and _may_have_fallen_back(evidence, split):
        return blank.unmeasured(
            "the graph is split with the CPU and has dynamic shapes, so the provider compiles it "
            "during the run and can silently use the CPU; export it with static shapes"
        )
    if split and not _is_precompiled_and_split(split):
        placement = weigh_split(blank, split, route, opset)
    else:
        placement = _by_time(blank, evidence.kernels, names)
    if provider.needs_confirmation and placement.fraction and not (report or evidence.submissions):
        return placement.unmeasured(
            f"ONNX Runtime assigns {placement.fraction:.1%} of {placement.basis} to the provider, "
            "which can also use the CPU, and neither its report nor xrt-smi confirms the NPU"
        )
    return placement


def _may_have_fallen_back(evidence: Evidence, split: Split) -> bool:
    is_dynamic = any(evidence.has_free_inputs or not node.is_static for node in split.on_device)
    return evidence.allows_late_fallback and is_dynamic


def _is_precompiled_and_split(split: Split) -> bool:
    """Return whether the CPU did heavy work beside a precompiled part, whose size is hidden."""
    is_precompiled = any(node.op == "EPContext" for node in split.on_device)
    return is_precompiled and any(node.multiply_adds != 0 for node in split.on_cpu)


def _by_time(blank: Placement, kernels: list[Kernel], names: set[str]) -> Placement:
    total_s = sum(kernel.seconds for kernel in kernels)
    if not total_s:
        return blank.unmeasured("the runtime's profile contains no timings")
    device_s = sum(kernel.seconds for kernel in kernels if kernel.provider in names)
    by_op: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        if kernel.provider not in names:
            by_op[kernel.op].append(kernel)
    slowest = sorted(by_op, key=lambda op: -sum(kernel.seconds for kernel in by_op[op]))
    cpu_ops = [CpuOp(op, len({kernel.name for kernel in by_op[op]})) for op in slowest]
    return replace(blank, fraction=device_s / total_s, basis="time", cpu_ops=cpu_ops)
