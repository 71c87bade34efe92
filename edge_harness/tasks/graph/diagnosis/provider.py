"""Find the nodes that the device computes wrongly, or cannot compile, by running cuts of the graph.

Adding outputs to the whole graph would change what the provider fuses, and can hide a fault. So
each cut keeps only the outputs that the rest of the graph reads, and gets the CPU's inputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

import numpy as np
from onnx import TensorProto

from ....models.graphs.onnx_file import int_attribute
from ....models.graphs.work import may_be_heavy
from ....planning.target import target_of
from ....sessions.cuts import CutFailed
from ....worker.wire.tensors import Array, Tensors
from ...outputs import least_snr_db
from ...outputs.parts import IDENTICAL_DB
from .difference import describe, has_overflowed, is_within_a_step, snr_db
from .findings import Fault, NodeError, finite
from .progress import announce, counting
from .steps import Steps
from .values import Values
from .workbench import FaultCut, GraphSample, Workbench

StepGroup = tuple[int, ...]

_WINDOWS, _MIN_WINDOW, _MAX_WINDOW = 24, 8, 32
_SMALL_GROUP = 12
_NO_VNNI = " This CPU has no VNNI, so sums of 8-bit products may overflow. Try reduce_range."


@dataclass(frozen=True)
class _Strictness:
    """The search's limits. The first two are in dB above a cut's bound."""

    wrong_db: float = 0
    clear_db: float = 20
    """Later nodes can shrink an error, so a cut this close to its bound is split too."""
    fused_db: float = 12
    """A group is wrong if it is this much worse in one cut than in several."""

    @classmethod
    def for_weak_spots(cls, more_db: float) -> "_Strictness":
        return cls(25 + more_db, 25 + more_db, 6)


@dataclass(frozen=True)
class CutOutcome:
    """The worst output of a cut over the samples, or the reason that the cut did not run."""

    snr_db: float
    least_db: float
    sample: GraphSample
    tensor: str = ""
    failure: CutFailed | None = None
    is_inherited: bool = False
    """Whether an input has overflowed. The cut is then a suspect at its bound, and no fault."""

    @property
    def margin_db(self) -> float:
        return self.snr_db - self.least_db


class ProviderSearch:
    def __init__(self, bench: Workbench, samples: Sequence[GraphSample], failure: CutFailed | None):
        """`failure` is the reason that the whole graph did not run on the device, if any."""
        self._bench, self._samples, self._failure = bench, samples, failure
        self.steps = Steps(bench.own.graph)
        self.faulty: list[StepGroup] = []
        self.unverified: list[str] = []
        self._outcomes: dict[StepGroup, CutOutcome] = {}
        self._strictness = _Strictness()
        self._smallest: list[StepGroup] = []
        route, kinds = bench.device.route, {it.data_type for it in bench.own.graph.stored.values()}
        own = "fp16" if TensorProto.FLOAT16 in kinds else bench.own.file.format
        own = own if own in ("fp16", "bf16") else "fp32"
        self._float_db = least_snr_db(route, own)
        self._quantised_db = least_snr_db(route, own, "partly quantised")
        self._in_float16 = self._float_db == least_snr_db(bench.cpu.route, "fp16")
        count = len(self.steps.all)
        size = min(max(count // _WINDOWS, _MIN_WINDOW), _MAX_WINDOW)
        self._windows = [tuple(range(at, min(at + size, count))) for at in range(0, count, size)]
        self._on_device: dict[GraphSample, Values] = {}

    async def run(self) -> None:
        for window in counting(self._windows, "Comparing the device with the CPU"):
            await self._search(window, is_covered=False)
        if len(self._windows) > 1:
            announce("Looking for nodes that are wrong only together")
            await self._search_across(self._windows)

    async def weak_spots(self, output_db: float) -> list[StepGroup]:
        """Return the least exact steps and groups that are within their bounds, the worst first.

        This searches again with higher bounds. Further windows lie across the first ones' ends.
        """
        faulty, smallest = self.faulty[:], self._smallest[:]
        self._strictness = _Strictness.for_weak_spots(max(0, output_db - self._float_db))
        across = [a[len(a) // 2 :] + b[: len(a) // 2] for a, b in pairwise(self._windows)]
        for window in counting([*self._windows, *across], "Looking for the least exact nodes"):
            known = set(chain(*self.faulty))
            if rest := tuple(step for step in window if step not in known):
                await self._search(rest, is_covered=True)
        weak = self.faulty[len(faulty) :]
        self.faulty, self._smallest, self._strictness = faulty, smallest, _Strictness()
        return sorted(weak, key=lambda it: self._outcomes[it].snr_db)

    def inherits(self, group: StepGroup) -> bool:
        return self._outcomes[group].is_inherited

    async def curve(self) -> list[NodeError]:
        """Return the error of each of the smallest cuts that the search ran, in graph order."""
        points, ends = [], {group[-1] for group in (*self._windows, *self.faulty)}
        for group in sorted({*self._smallest, *self.faulty}, key=lambda it: (it[-1], len(it))):
            seen, node, total = self._outcomes[group], self.steps.all[group[-1]].node, None
            if group[-1] in ends:
                total = await self._accumulated_db(self.steps.cone(group).outputs, self._samples[0])
            local = None if seen.is_inherited else finite(seen.snr_db)
            points.append(NodeError(node.name, node.op_type, local, total, len(group)))
        return points

    async def finding(self, group: StepGroup) -> FaultCut:
        seen, cone, graph = self._outcomes[group], self.steps.cone(group), self.steps.graph
        load = partial(seen.sample.on_cpu.load, [*cone.inputs, *cone.outputs])
        nodes = [self.steps.all[step].node for step in group]
        fault = Fault(
            nodes[0].name,
            "+".join(node.op_type for node in nodes),
            "crash" if seen.failure else "provider",
            await self._cause(group, load()),
            finite(seen.snr_db),
            seen.least_db,
            [node.name for node in nodes],
            seen.tensor or cone.outputs[0],
            seen.sample.name,
            None if seen.failure else await self._accumulated_db([seen.tensor], seen.sample),
        )
        return FaultCut(fault, graph, cone, self._bench.device, load)

    async def _search(self, group: StepGroup, is_covered: bool) -> None:
        """`is_covered` means that a larger cut with these steps was within its bound."""
        seen = await self._test(group)
        if seen.margin_db >= self._strictness.clear_db or len(group) == 1:
            self._smallest.append(group)
        if seen.margin_db >= self._strictness.clear_db:
            return
        if len(group) > 1:
            halves = [group[: len(group) // 2], group[len(group) // 2 :]]
            for half in halves:
                await self._search(half, is_covered or seen.margin_db >= 0)
            await self._search_across(halves)
            return
        (name,) = self.steps.names(group)
        if self._is_faulty(seen) and await self._varies_on_cpu(group):
            self.unverified.append(f"{name} gives other values on each run, even on the CPU.")
        elif self._is_faulty(seen):
            self.faulty.append(group)
        elif seen.failure and not is_covered:
            self.unverified.append(f"{name} does not run alone: {seen.failure.first_line}")

    async def _search_across(self, parts: list[StepGroup]) -> None:
        """Find the faults that need steps from several parts, after each part was searched."""
        while True:
            known = set(chain(*self.faulty))
            parts = [it for part in parts if (it := tuple(s for s in part if s not in known))]
            rest = tuple(chain(*parts))
            if len(parts) < 2 or not self._is_faulty(together := await self._test(rest)):
                return
            if together.failure:
                group = await self._shrink(
                    rest, lambda it: bool(it.failure) and self._is_faulty(it)
                )
            else:
                limit_db = await self._apart_db(parts, together) - self._strictness.fused_db
                if together.snr_db >= limit_db:  # The parts' own errors add up to this.
                    return
                is_wrong = partial(self._is_below, limit_db)
                group = await self._shrink(rest, is_wrong)
            self.faulty.append(group)

    async def _apart_db(self, parts: list[StepGroup], together: CutOutcome) -> float:
        """Return the SNR when the device runs the parts one by one, each on the last's outputs."""
        right, rest = together.sample.on_cpu, tuple(chain(*parts))
        seen = Values(self.steps.graph, self._bench.device, {})
        made: set[str] = set()
        try:
            for cone in map(self.steps.cone, parts):
                inputs = await right.get([it for it in cone.inputs if it not in made])
                inputs |= seen.load(made.intersection(cone.inputs))
                cut = self.steps.graph.cut(cone, inputs)
                seen.keep(await self._bench.run_on_device(cut, inputs))
                made.update(cone.outputs)
        except CutFailed:  # A small group with a part that cannot run is as narrow as it gets.
            return IDENTICAL_DB if len(rest) <= _SMALL_GROUP // 2 else -math.inf
        outputs = self.steps.cone(rest).outputs
        return min([await self._snr_db(it, seen.load([it])[it], right) for it in outputs])

    async def _shrink(self, group: StepGroup, is_wrong: Callable[[CutOutcome], bool]) -> StepGroup:
        """Remove steps from the group for as long as it stays wrong, in ever smaller runs."""
        size = len(group) // 2
        while size:
            at = 0
            while at < len(group) and len(group) > 1:
                rest = group[:at] + group[at + size :]
                if rest and is_wrong(await self._test(rest)):
                    group = rest
                else:
                    at += size
            is_stuck = len(group) > _SMALL_GROUP * size  # More tries would cost too much.
            size = 0 if is_stuck or size == 1 else max(1, min(size, len(group)) // 2)
        return group

    def _is_faulty(self, seen: CutOutcome) -> bool:
        if not seen.failure:
            return seen.margin_db < self._strictness.wrong_db
        # A provider may reject a cut of a graph that it accepts, so the failure must be the same.
        return bool(self._failure and bool(self._failure.detail) == bool(seen.failure.detail))

    def _is_below(self, limit_db: float, seen: CutOutcome) -> bool:
        return not seen.failure and self._is_faulty(seen) and seen.snr_db < limit_db

    async def _varies_on_cpu(self, group: StepGroup) -> bool:
        seen, cone = self._outcomes[group], self.steps.cone(group)
        if seen.failure:
            return False
        inputs = seen.sample.on_cpu.load(cone.inputs)
        cut = self.steps.graph.cut(cone, inputs)
        first, again = [(await self._bench.cpu.run(cut, inputs))[seen.tensor] for _ in range(2)]
        return snr_db(again, first) < seen.least_db

    async def _test(self, group: StepGroup) -> CutOutcome:
        if group not in self._outcomes:
            outcomes = []
            for sample in self._samples:
                outcomes.append(await self._test_on(group, sample))
                if outcomes[-1].failure:
                    break
            self._outcomes[group] = min(outcomes, key=lambda it: it.snr_db)
        return self._outcomes[group]

    async def _test_on(self, group: StepGroup, sample: GraphSample) -> CutOutcome:
        is_quantised = any(self.steps.all[step].is_quantised for step in group)
        least_db = self._quantised_db if is_quantised else self._float_db
        cone = self.steps.cone(group)
        await sample.on_cpu.compute(cone.inputs)
        values = await sample.on_cpu.get([*cone.inputs, *cone.outputs])
        try:
            outputs = await self._bench.run_on_device(self.steps.graph.cut(cone, values), values)
        except CutFailed as failure:
            return CutOutcome(-math.inf, least_db, sample, failure=failure)
        # The CPU computes float16 nodes in float32. It overflows only at the ends of a cut.
        if any(has_overflowed(values[name]) for name in cone.inputs):
            return CutOutcome(least_db, least_db, sample, cone.outputs[0], is_inherited=True)
        for name in (it for it in cone.outputs if has_overflowed(values[it])):
            return CutOutcome(-math.inf, least_db, sample, name)
        ratios = {name: await self._snr_db(name, it, sample.on_cpu) for name, it in outputs.items()}
        worst = min(ratios, key=ratios.__getitem__)
        return CutOutcome(ratios[worst], least_db, sample, worst)

    async def _snr_db(self, tensor: str, actual: Array, right: Values) -> float:
        wanted, node = right.load([tensor])[tensor], self.steps.graph.maker(tensor)
        if self._bench.own.file.is_quantised and is_within_a_step(actual, wanted):
            return IDENTICAL_DB
        is_choice = node and node.op_type in ("TopK", "ArgMax", "ArgMin")
        if node and is_choice and tensor == node.output[-1] and actual.shape == wanted.shape:
            # Tied scores have no order, so compare the scores that the indices select.
            scores = (await right.get([node.input[0]]))[node.input[0]]
            axis = int_attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            if actual.size and 0 <= actual.min() <= actual.max() < scores.shape[axis]:
                shape = list(scores.shape)
                shape[axis] = -1
                chosen = (it.reshape(shape) for it in (actual, wanted))
                actual, wanted = (np.take_along_axis(scores, it, axis) for it in chosen)
        return snr_db(actual, wanted)

    async def _accumulated_db(self, tensors: Sequence[str], sample: GraphSample) -> float | None:
        """Return the tensors' SNR when the device also computes all that comes before them."""
        if self._failure:
            return None
        try:
            if sample not in self._on_device:
                values = Values(self.steps.graph, self._bench.device, sample.inputs)
                self._on_device[sample] = values
                for window in counting(self._windows, "Following the error along the graph"):
                    await values.compute(self.steps.cone(window).outputs)
            seen = await self._on_device[sample].get(tensors)
        except CutFailed:
            return None
        wanted = await sample.on_cpu.get(tensors)
        return finite(min(snr_db(seen[name], wanted[name]) for name in tensors))

    async def _cause(self, group: StepGroup, values: Tensors) -> str:
        seen, cone = self._outcomes[group], self.steps.cone(group)
        together = (
            "The error appears only when these nodes run together. " if len(group) > 1 else ""
        )
        failure = seen.failure
        if not failure:
            try:
                cut = self.steps.graph.cut(cone, values)
                actual = (await self._bench.run_on_device(cut, values))[seen.tensor]
            except CutFailed as error:
                failure = error
            else:
                inputs = (values[name] for name in cone.inputs)
                cause = together + describe(actual, values[seen.tensor], inputs, self._in_float16)
                return cause + _NO_VNNI * self._may_overflow_its_sums(group)
        what = "The provider rejects it" if failure.detail else "It crashes or hangs the runtime"
        return f"{together}{what}: {failure.first_line}"

    def _may_overflow_its_sums(self, group: StepGroup) -> bool:
        route, steps = self._bench.device.route, (self.steps.all[it] for it in group)
        has_products = any(it.is_quantised and may_be_heavy(it.node.op_type) for it in steps)
        return has_products and route.device.kind == "cpu" and target_of(route).lacks_vnni
