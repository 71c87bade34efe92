"""Read the time of each operator, and of each crossing to or from the device, from a profile."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from ...models.graphs.work import NodeWork
from ...routes.resolve import ResolvedRoute
from ...sessions.operators import Crossing, OperatorTime, TimeProfile
from ...worker.wire.evidence import Evidence, Kernel
from .evidence import original_name, read_vendor_report, split_by_assignment, split_by_report

_COPIES = {"MemcpyFromHost": True, "MemcpyToHost": False}  # Whether each copies to the device.
_LAYOUT_SUFFIX = re.compile(r"_nchwc(_token_\d+)?$")


def read_time_profile(
    route: ResolvedRoute, evidence: Evidence, warm: Sequence[Kernel], work: list[NodeWork]
) -> TimeProfile:
    """`warm` has the kernels of the runs after the first, which also compiles and allocates."""
    provider = route.spec.provider
    assert provider
    names, kernels = {provider.name, *provider.aliases}, _fastest_run(warm)
    if not (total_s := sum(kernel.seconds for kernel in kernels)):
        return TimeProfile(note="The runtime's profile has no times.")
    report, assigned = read_vendor_report(evidence.report), evidence.assignment or []
    split = split_by_report(work, report) if report else split_by_assignment(work, assigned, names)
    originals = {name: node.name for node in work for name in node.outputs}
    originals |= {node.name: node.name for node in work}
    fused = [it for it in kernels if it.provider in names and _is_fused(it, names)]
    operators = [
        OperatorTime(
            it.name if it in fused else _users_name(it.name, originals),
            "fused" if it in fused else it.op,
            route.device.kind if it.provider in names else "cpu",
            it.seconds,
            it.seconds / total_s,
            len(split.on_device) or None if fused == [it] else None,
            it in fused,
        )
        for it in sorted(kernels, key=lambda it: -it.seconds)
    ]
    note = None
    if fused:
        events = "one fused event" if len(fused) == 1 else f"{len(fused)} fused events"
        note = f"{provider.name} reports {events}, so its operators have no times of their own."
    elif route.device.kind.startswith("gpu"):
        note = (
            "A GPU runs its operators in the background. These are the times to submit them, "
            "and a copy to the CPU includes the wait for them."
        )
    sides = {it.name: True for it in split.on_device} | {it.name: False for it in split.on_cpu}
    return TimeProfile(operators, list(_crossings(route, work, sides, kernels)), note)


def _fastest_run(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return each kernel once, with its time in its fastest run. The turns of a loop add up."""
    seconds: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for kernel in kernels:
        seconds[kernel.name][kernel.run] += kernel.seconds
    return [
        Kernel(name, it.op, it.provider, min(seconds[name].values()), it.output_shapes)
        for name, it in {kernel.name: kernel for kernel in kernels}.items()
    ]


def _is_fused(kernel: Kernel, names: Collection[str]) -> bool:
    """A compiling provider names the event of a whole part after itself, or after its hash."""
    stems = (name.removesuffix("ExecutionProvider").lower() for name in names)
    is_generated = any(kernel.op.lower().startswith(stem) for stem in stems)
    return is_generated or kernel.op == "EPContext" or kernel.op in kernel.name.split(":")


def _users_name(name: str, originals: Mapping[str, str]) -> str:
    """ONNX Runtime names a node that it rewrites after the node, or after the node's output."""
    return originals.get(original_name(_LAYOUT_SUFFIX.sub("", name), originals), name)


def _crossings(
    route: ResolvedRoute, work: list[NodeWork], sides: Mapping[str, bool], kernels: list[Kernel]
) -> Iterator[Crossing]:
    """`sides` says whether each node ran on the device. It lacks the nodes that were fused away."""
    sources: dict[str, NodeWork] = {}
    copies, seen = [it for it in kernels if it.op in _COPIES], set()
    for node in work:
        earlier = [(name, sources[name]) for name in node.inputs if name in sources]
        if node.name not in sides:
            if earlier and node.op not in ("Shape", "Size"):  # With fixed shapes, these are folded.
                sources |= dict.fromkeys(node.outputs, earlier[0][1])
            continue
        sources |= dict.fromkeys(node.outputs, node)
        for tensor, source in earlier:
            if sides[source.name] == (to_device := sides[node.name]) or tensor in seen:
                continue
            seen.add(tensor)
            shape, size = node.input_sizes.get(tensor, (None, None))
            fits = (it for it in copies if _COPIES[it.op] == to_device)
            if copy := next(
                (it for it in fits if shape in (None, *map(tuple, it.output_shapes))), None
            ):
                copies.remove(copy)
            target = route.device.kind if to_device else "cpu"
            cost = (copy.seconds, "profile") if copy else (None, None)
            yield Crossing(tensor, source.name, node.name, target, size, *cost)
