"""Find few nodes to keep on the CPU or in float, and run the whole graph to verify the choice."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from itertools import groupby
from typing import TypeVar

from ....models.graphs.cutting import Cuttable
from ....sessions.cuts import CutFailed
from ....worker.wire.tensors import Tensors
from ...outputs import OutputCheck
from .steps import Steps
from .workbench import Goal, GraphSample, Workbench, whole

T = TypeVar("T")

_MAX_PRUNED = 8  # Each try compiles the whole graph.


async def smallest(
    ranked: Sequence[T], first: int, works: Callable[[Sequence[T]], Awaitable[bool]]
) -> list[T] | None:
    """Return the shortest start of `ranked` that works, without the items that it can spare.

    The search starts with the `first` items, and assumes that an empty choice fails. It returns
    None if all the items together fail too.
    """
    too_few, enough = 0, min(max(first, 1), len(ranked))
    while not (enough and await works(ranked[:enough])):
        if enough == len(ranked):
            return None
        too_few, enough = enough, min(2 * enough, len(ranked))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if await works(ranked[:middle]) else (middle, enough)
    chosen = list(ranked[:enough])
    for item in reversed(chosen[:-1] if enough <= _MAX_PRUNED else []):
        if await works(rest := [it for it in chosen if it is not item]):
            chosen = rest
    return chosen


async def check_split(
    bench: Workbench,
    graph: Cuttable,
    on_cpu: Collection[str],
    goal: Goal,
    stop_if_wrong: bool,
) -> list[OutputCheck]:
    """Run the named nodes on the CPU and the others on the device, and check the outputs."""
    parts = [(False, whole(graph))]
    if on_cpu:
        steps = Steps(graph)
        runs = groupby(range(len(steps.all)), lambda it: steps.all[it].node.name in on_cpu)
        parts = [(is_on_cpu, steps.cone(list(run))) for is_on_cpu, run in runs]
    last_use = {name: number for number, (_, cone) in enumerate(parts) for name in cone.inputs}

    async def run(sample: GraphSample) -> Tensors:
        values = sample.inputs
        for number, (is_on_cpu, cone) in enumerate(parts):
            cut = graph.cut(cone, values)
            values |= await (bench.cpu.run if is_on_cpu else bench.run_on_device)(cut, values)
            for name in cone.inputs:
                if last_use[name] == number and name not in graph.outputs:
                    del values[name]
        return {name: values[name] for name in graph.outputs if name in values}

    try:
        return await goal.check_all(bench, run, bench.samples, stop_if_wrong)
    except CutFailed as failure:
        why = failure.first_line
        return [
            OutputCheck(name, False, reason=f"it does not run: {why}") for name in graph.outputs
        ]


def all_right(checks: Sequence[OutputCheck]) -> bool:
    """Return whether every output was checked and is right."""
    return bool(checks) and all(it.ok for it in checks)
