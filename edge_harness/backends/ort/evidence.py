"""Match the nodes that ONNX Runtime or VitisAI reports to the nodes of the original graph."""

import re
from collections.abc import Container

import msgspec

from ...models.graphs.work import NodeWork, may_be_heavy
from ...sessions.placement import Split
from ...worker.wire.evidence import AssignedNode

# VAIML is the NPU in a BF16 graph. DPU and IPU are the NPU's names in older releases.
_NPU_NAMES = ("NPU", "VAIML", "DPU", "IPU")
# VITIS_EP_CPU is the CPU, though ONNX Runtime assigns its nodes to the VitisAI provider.
_CPU_NAMES = ("CPU", "VITIS_EP_CPU")
_RENAMED = re.compile(r"(_token_\d+|/[^/]*/?)$")


class _DeviceCount(msgspec.Struct, rename="camel"):
    name: str
    node_num: int


class _ReportedNode(msgspec.Struct, rename="camel"):
    op_type: str
    device: str
    output: list[str] = []


class VendorReport(msgspec.Struct, rename="camel"):
    """VitisAI's report of the device that runs each node."""

    device_stat: list[_DeviceCount]
    node_stat: list[_ReportedNode] = []

    def npu_share(self) -> float | None:
        counts = {each.name: each.node_num for each in self.device_stat if each.name != "all"}
        total = sum(counts.values())
        return sum(counts.get(name, 0) for name in _NPU_NAMES) / total if total else None

    def unknown_devices(self) -> list[str]:
        """Return the devices that run nodes and are not known to be the NPU or the CPU."""
        names = {each.name for each in self.device_stat if each.node_num}
        names.update(node.device for node in self.node_stat)
        return sorted(names - {"all", *_NPU_NAMES, *_CPU_NAMES})


def read_vendor_report(document: object) -> VendorReport | None:
    """Parse a VitisAI report. Return None if the document is invalid or counts no nodes."""
    try:
        report = msgspec.convert(document, VendorReport)
    except msgspec.ValidationError:
        return None
    return None if report.npu_share() is None else report


def split_by_assignment(work: list[NodeWork], nodes: list[AssignedNode], names: set[str]) -> Split:
    """Split the graph's nodes by the provider that ONNX Runtime assigned them to.

    `names` are the names of the route's provider. ONNX Runtime lists nodes after its first
    optimisations, so some nodes are fused, renamed or new.
    """
    originals = {node.name for node in work}
    where = {node.name: node.provider in names for node in nodes if node.name in originals}
    unmatched = []
    for node in nodes:
        name = original_name(node.name, originals)
        if name in originals and name:
            where.setdefault(name, node.provider in names)
        elif node.provider not in names:
            unmatched.append(node.op)
    return _split(work, where, unmatched)


def original_name(name: str, originals: Container[str]) -> str:
    """Remove what ONNX Runtime's optimiser appends to a name, until it is one of `originals`."""
    while name not in originals and (shorter := _RENAMED.sub("", name)) != name:
        name = shorter
    return name


def split_by_report(work: list[NodeWork], report: VendorReport) -> Split:
    """Split the graph's nodes by VitisAI's report.

    The report has no node names, so each node is matched by its output tensors.
    """
    producers = {output: node.name for node in work for output in node.outputs}
    where, unmatched = {}, []
    for node in report.node_stat:
        names = [producers[output] for output in node.output if output in producers]
        where.update(dict.fromkeys(names, node.device in _NPU_NAMES))
        if not names and node.device not in _NPU_NAMES:
            unmatched.append(node.op_type)
    return _split(work, where, unmatched)


def _split(work: list[NodeWork], where: dict[str, bool], unmatched_cpu_ops: list[str]) -> Split:
    # An unmatched heavy CPU node could be any missing heavy node, so count them all as CPU nodes.
    if any(map(may_be_heavy, unmatched_cpu_ops)):
        where = {node.name: False for node in work if node.multiply_adds != 0} | where
    found = [node for node in work if node.name in where]
    return Split([it for it in found if where[it.name]], [it for it in found if not where[it.name]])
