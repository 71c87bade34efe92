"""What a runtime recorded of a session, and which of the graph's own nodes it speaks of."""

import re

import msgspec

from ...models.graphs.work import NodeWork, may_be_heavy
from ...sessions.placement import Split
from ...worker.wire.evidence import AssignedNode

_NPU_NAMES = ("NPU", "DPU")  # VITIS_EP_CPU is the CPU, though ONNX Runtime credits the provider.
_RENAMED = re.compile(r"(_token_\d+|/[^/]*/?)$")


class _DeviceCount(msgspec.Struct, rename="camel"):
    name: str
    node_num: int


class _ReportedNode(msgspec.Struct, rename="camel"):
    op_type: str
    device: str
    output: list[str] = []


class VendorReport(msgspec.Struct, rename="camel"):
    """VitisAI's own account of where it put each node."""

    device_stat: list[_DeviceCount]
    node_stat: list[_ReportedNode] = []

    def npu_share(self) -> float | None:
        counts = {each.name: each.node_num for each in self.device_stat if each.name != "all"}
        total = sum(counts.values())
        return sum(counts.get(name, 0) for name in _NPU_NAMES) / total if total else None


def read_vendor_report(document: object) -> VendorReport | None:
    """Return the report, or None if the document is not one or counts no nodes."""
    try:
        report = msgspec.convert(document, VendorReport)
    except msgspec.ValidationError:
        return None
    return None if report.npu_share() is None else report


def split_by_assignment(work: list[NodeWork], nodes: list[AssignedNode], ours: set[str]) -> Split:
    """The runtime lists nodes after its first optimisations: some are fused, and some are new."""
    originals = {node.name for node in work}
    where = {node.name: node.provider in ours for node in nodes if node.name in originals}
    strays = []
    for node in nodes:
        name = node.name
        while name not in originals and (shorter := _RENAMED.sub("", name)) != name:
            name = shorter
        if name in originals and name:
            where.setdefault(name, node.provider in ours)
        elif node.provider not in ours:
            strays.append(node.op)
    return _split(work, where, strays)


def split_by_report(work: list[NodeWork], report: VendorReport) -> Split:
    """The report has no names, but a node can be known by a tensor that it makes."""
    makers = {output: node.name for node in work for output in node.outputs}
    where, strays = {}, []
    for node in report.node_stat:
        names = [makers[output] for output in node.output if output in makers]
        where.update(dict.fromkeys(names, node.device in _NPU_NAMES))
        if not names and node.device not in _NPU_NAMES:
            strays.append(node.op_type)
    return _split(work, where, strays)


def _split(work: list[NodeWork], where: dict[str, bool], stray_cpu_ops: list[str]) -> Split:
    # Heavy work on the CPU under an unknown name may be any node that has not been found.
    if any(map(may_be_heavy, stray_cpu_ops)):
        where = {node.name: False for node in work if node.multiply_adds != 0} | where
    found = [node for node in work if node.name in where]
    return Split([it for it in found if where[it.name]], [it for it in found if not where[it.name]])
