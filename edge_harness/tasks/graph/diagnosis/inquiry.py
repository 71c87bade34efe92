"""Decide which searches a graph needs, and turn their results into faults and a remedy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import onnx

from ....models.graphs.cutting import Cuttable
from ....sessions.cuts import CutFailed
from ...outputs import OutputCheck, least_snr_db
from .findings import Diagnosis, Remedy
from .layers import Layer, Layers
from .progress import announce
from .provider import ProviderSearch, StepGroup
from .reference import ReferenceSearch
from .remedy import all_right, check_split, smallest
from .splicing import splice
from .workbench import FaultCut, Goal, Workbench

_ADDS_UP = "It is within its own bound, but the outputs are right only without its error."
_POOR_DB = 20.0
_CONVERTER_ERRORS = (RuntimeError, ValueError, onnx.version_converter.ConvertError)


@dataclass(frozen=True)
class WholeRun:
    """The device's outputs, compared with the CPU's and then with the reference's, if any."""

    goals: list[Goal]
    checks: list[list[OutputCheck]]
    failure: CutFailed | None
    asked_db: float | None


class Inquiry:
    def __init__(self, bench: Workbench, run: WholeRun, samples: int, result: Diagnosis) -> None:
        self._bench, self._run, self._result = bench, run, result
        self._samples, self._goal = bench.samples[:samples], run.goals[-1]
        self._findings: list[FaultCut] = []
        self._on_cpu: list[str] = []
        self._kept: list[Layer] = []
        """The layers that the remedy takes from the reference."""
        self._layers: Layers | None = None
        self._passed: dict[object, list[OutputCheck]] = {}

    async def carry_out(self) -> tuple[list[FaultCut], Cuttable | None]:
        """Fill in the result. Return the findings, and the graph with the remedy's float nodes."""
        run, result = self._run, self._result
        # A quantised graph's bound is so low that it can pass with a wrong node.
        needed = [
            goal.is_quantised or not all(it.ok for it in checks)
            for goal, checks in zip(run.goals, run.checks, strict=True)
        ]
        result.outputs, result.searched_samples = run.checks[-1], len(self._samples) * any(needed)
        if needed[0]:
            await self._search_device()
        if self._goal.of_reference and needed[-1]:
            await self._search_file()
        self._findings.sort(key=_severity)
        result.faults = [finding.fault for finding in self._findings]
        if not self._findings:
            result.unverified += _unexplained([it for checks in run.checks for it in checks])
            return [], None
        outputs = await self._try(self._on_cpu, self._kept, self._goal, is_final=True)
        from_reference = [self._layers.reference_names(it) for it in self._kept if self._layers]
        result.remedy = Remedy(
            list(dict.fromkeys([*self._on_cpu, *(layer.node.name for layer in self._kept)])),
            all_right(outputs),
            self._on_cpu,
            list(dict.fromkeys(chain(*from_reference))),
            outputs,
        )
        return self._findings, self._splice(self._kept) if self._kept else None

    async def _search_device(self) -> None:
        bench, goal = self._bench, self._run.goals[0]
        search = ProviderSearch(bench, self._samples, self._run.failure)
        await search.run()
        self._findings += [await search.finding(group) for group in search.faulty]
        self._result.against_cpu = await search.curve()
        self._result.unverified += search.unverified
        order = sorted(range(len(search.faulty)), key=lambda it: _severity(self._findings[it]))
        faulty = [step for number in order for step in search.faulty[number]]
        self._on_cpu = search.steps.names(faulty)
        if not any(it.ok is False for it in self._run.checks[0]):
            return
        # A quantised graph's outputs cannot show that a faulty node is harmless.
        required = faulty if goal.is_quantised else []
        optional: list[StepGroup] = [(step,) for step in faulty if step not in required]

        def names(groups: Sequence[StepGroup]) -> list[str]:
            return search.steps.names(chain(required, *groups))

        async def works(groups: Sequence[StepGroup]) -> bool:
            return all_right(await self._try(names(groups), [], goal))

        if required and await works([]):
            return
        if not (chosen := await smallest(optional, len(optional), works)):
            weak = await search.weak_spots(goal.least_db)
            chosen = await smallest([*optional, *weak], len(optional) + 1, works)
            for group in (it for it in chosen or () if it in weak and not search.inherits(it)):
                self._findings.append(_adding_up(await search.finding(group)))
        self._on_cpu = names(chosen or optional)

    async def _search_file(self) -> None:
        search = ReferenceSearch(self._bench, self._samples)
        await search.run()
        # Coarse rounding is a fault only if the outputs suffer, and nothing else explains that.
        is_poor = any(it.snr_db is not None and it.snr_db < _POOR_DB for it in self._run.checks[-1])
        if is_poor and not self._findings and all(it.is_rounding for it in search.faulty()):
            search.blame_rounding_below(_POOR_DB)
        self._layers, faulty = search.layers, sorted(search.faulty(), key=lambda it: it.snr_db)
        # A node that the reference lacks is part of the layer of each of its readers.
        worst = {error.layer.node.name: error for error in reversed(faulty)}
        self._findings += [await search.finding(error) for error in worst.values()]
        self._result.against_reference = await search.curve()
        self._result.unverified += search.unverified
        if self._run.asked_db is None and any(it.is_rounding for it in faulty):
            partly_db = least_snr_db(self._bench.device.route, "partly quantised")
            self._goal = replace(self._goal, least_db=partly_db, checks_parts=True)
        if not (faulty or any(it.ok is False for it in self._run.checks[-1])):
            return
        required = [it.layer for it in faulty if self._goal.is_quantised and not it.is_rounding]
        known = [it for it in search.to_keep(faulty) if it not in required]
        self._kept = [*required, *known]

        async def works(layers: Sequence[Layer]) -> bool:
            return all_right(await self._try(self._on_cpu, [*required, *layers], self._goal))

        # The outputs of a float graph are already known to be wrong without a remedy.
        if (required or self._on_cpu or self._goal.is_quantised) and await works([]):
            return
        chosen = await smallest(known, len(known), works)
        if not chosen:
            ranked = search.to_keep(await search.by_effect(search.inexact()))
            chosen = await smallest([it for it in ranked if it not in required], len(known), works)
        if chosen:
            self._kept = [*required, *chosen]
            errors = [search.errors[it] for it in chosen if it in search.errors and not faulty]
            self._findings += [_adding_up(await search.finding(error)) for error in errors]

    async def _try(
        self, on_cpu: list[str], kept: list[Layer], goal: Goal, is_final: bool = False
    ) -> list[OutputCheck]:
        """Run the whole graph with a remedy. This uses the device, whose optimiser can undo one."""
        if (key := (frozenset(on_cpu), frozenset(kept), goal)) in self._passed:
            return self._passed[key]
        announce(f"Trying a remedy for {len(on_cpu) + len(kept)} of the nodes")
        if not (graph := self._splice(kept) if kept else self._bench.own.graph):
            why = "the reference's nodes cannot be converted to the graph's opset"
            return [OutputCheck(name, None, reason=why) for name in self._bench.own.graph.outputs]
        checks = await check_split(self._bench, graph, on_cpu, goal, stop_if_wrong=not is_final)
        if all_right(checks):
            self._passed[key] = checks
        return checks

    def _splice(self, kept: list[Layer]) -> Cuttable | None:
        assert self._layers
        try:
            return splice(self._layers, kept)
        except _CONVERTER_ERRORS:
            return None


def _adding_up(finding: FaultCut) -> FaultCut:
    fault = finding.fault
    fault.cause = f"{_ADDS_UP} {fault.cause}"
    if fault.local_snr_db is not None:  # The reproducer must fail.
        fault.least_snr_db = math.ceil(fault.local_snr_db + 3)
    return finding


def _severity(finding: FaultCut) -> tuple[bool, float]:
    """Rank by the node's own error. Rounding comes last, because some of it is expected."""
    fault = finding.fault
    return (
        fault.kind == "quantisation",
        -math.inf if fault.local_snr_db is None else fault.local_snr_db,
    )


def _unexplained(checks: list[OutputCheck]) -> list[str]:
    if wrong := [it for it in checks if it.ok is False]:
        return [f"An output is wrong ({wrong[-1]}), but no node or group of nodes explains it."]
    return list(dict.fromkeys(f"An output is unchecked ({it})." for it in checks if it.ok is None))
