"""Join each case's speed, from its benchmarks, with its quality and memory, from its acceptance."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from ...config.values import format_size
from ..compare.runs import Measurement, MetricKey, RecordedResult, Series
from ..key_metrics import QUALITIES, SHARES, SPEEDS
from ..wording import describe_workload, number
from .evidence import amount
from .fleet import CurrentCase, evidence_of, setup_key

MEMORY = MetricKey("peak_bytes", "bytes", "lower", None)
LEAST_KL = 1e-4
"""Float32 rounding can cause a smaller divergence, so smaller values are shown as equal."""

_TEXT, _GRAPH = "text-generation", "graph"
_BENCHMARKS = {_TEXT: "sweep", _GRAPH: "graph_latency"}
# These name the model, and so differ between cases that had the same load.
_NOT_THE_LOAD = ("graph", "digest")


@dataclass(frozen=True)
class Reading:
    metric: MetricKey
    value: float
    note: str = ""
    caveat: str | None = None
    """Why the value is not ranked."""
    method: str = ""
    """The conditions that must be equal for two values to be fully comparable."""

    def __str__(self) -> str:
        name, unit, value = self.metric.name, self.metric.unit, self.value
        if self.metric == MEMORY:
            return format_size(value)
        if name in SHARES:
            return f"{value:.1%}"
        if name == "kl_source":
            return f"≤ {LEAST_KL}" if value <= LEAST_KL else number(value)
        if name in QUALITIES:
            return f"{value:.4f}"
        if unit == "ratio":
            return number(value)
        if unit == "s" and value < 1:
            return f"{number(value * 1000)} ms"
        return f"{number(value)} {unit}"


@dataclass(frozen=True)
class Load:
    """What a benchmark asked of the model. Only speeds under the same load are compared."""

    description: str
    speed: str
    """The name of its main metric."""


@dataclass(eq=False)
class Candidate:
    """One model with one setup, on one route of one host."""

    task: str
    host: str
    route: str
    model: str
    params: dict[str, Any]
    verdict: str | None = None
    """The verdict of its acceptance, or None if that was not run."""
    accepted: dict[str, Reading] = field(default_factory=dict)
    speeds: dict[Load, dict[str, Reading]] = field(default_factory=dict)

    @property
    def is_emulated(self) -> bool:
        return bool(self.params.get("emulated"))

    def readings(self, load: Load | None) -> dict[str, Reading]:
        return self.accepted | (self.speeds.get(load, {}) if load else {})


def candidates_of(
    acceptances: Sequence[CurrentCase], benchmarks: Iterable[CurrentCase]
) -> list[Candidate]:
    found: dict[str, Candidate] = {}
    for case in benchmarks:
        task = _task_of(case)
        for series, result in case.results.items():
            if _times_the_model(task, case, series) and (speeds := _speeds(result)):
                new = Candidate(task, case.host, case.route, case.model, series.setup)
                load = Load(_describe_load(series, result), next(iter(speeds)))
                key = repr([case.host, case.route, case.model, series.setup])
                found.setdefault(key, new).speeds[load] = speeds
    # One acceptance serves all the benchmarks that differ from it only in, say, their threads.
    timed: dict[tuple[str, ...], list[Candidate]] = {}
    for each in found.values():
        timed.setdefault(_identity(each), []).append(each)
    for case in acceptances:
        untimed = Candidate(_task_of(case), case.host, case.route, case.model, case.params)
        for each in timed.setdefault(_identity(case), [untimed]):
            each.verdict, each.accepted = case.verdict, _accepted(case)
    return [each for group in timed.values() for each in group]


def _identity(case: Candidate | CurrentCase) -> tuple[str, ...]:
    return case.host, case.route, setup_key(case.model, case.params)


def _task_of(case: CurrentCase) -> str:
    if task := next(filter(None, (series.params.get("task") for series in case.results)), None):
        return str(task)
    is_graph = PureWindowsPath(case.model).suffix.lower() in (".onnx", ".pt2", ".pt")
    return _GRAPH if is_graph and not case.newest("sweep") else _TEXT


def _describe_load(series: Series, result: RecordedResult) -> str:
    workload = {key: it for key, it in series.workload.items() if key not in _NOT_THE_LOAD}
    tool = evidence_of(result).get("imported_from")
    return ", ".join(filter(None, [describe_workload(workload), tool and f"measured by {tool}"]))


def _times_the_model(task: str, case: CurrentCase, series: Series) -> bool:
    """Return whether the test is the task's main benchmark. --graph times another file."""
    is_own = PureWindowsPath(series.model).name == PureWindowsPath(case.model).name
    if task in _BENCHMARKS:
        return is_own and series.name == _BENCHMARKS[task]
    return is_own and not series.name.startswith("graph_")


def _speeds(result: RecordedResult) -> dict[str, Reading]:
    caveat = "dirty window" if result.gate == "dirty" else _caveat(result)
    measured = {it.metric.name: it for it in result.measurements if amount(it.mean)}
    return {
        name: Reading(it.metric, it.mean, _spread(it), caveat, str(it.metric.definition))
        for name in SPEEDS
        if (it := measured.get(name))
    }


def _spread(measurement: Measurement) -> str:
    return f"± {math.sqrt(measurement.noise):.0%}" if measurement.count > 1 else "one sample"


def _accepted(case: CurrentCase) -> dict[str, Reading]:
    readings = {}
    for result in filter(None, map(case.newest, ("parity", "accuracy"))):
        samples = amount(evidence_of(result).get("samples"))
        note = f"{samples:,} samples" if samples else ""
        for it in result.measurements:
            if it.metric.name in QUALITIES and abs(it.mean) < 1e30:
                method = str(it.metric.definition)
                readings[it.metric.name] = Reading(it.metric, it.mean, note, method=method)
    memory = case.newest("memory")
    if memory and (peak := amount(evidence_of(memory).get(MEMORY.name))):
        tokens = amount(evidence_of(memory).get("context_tokens"))
        note = f"context {tokens:,}" if tokens else ""
        readings[MEMORY.name] = Reading(MEMORY, peak, note, _caveat(memory), method=note)
    return readings


def _caveat(result: RecordedResult) -> str | None:
    return {"passed": None, "skipped": "unverified"}.get(result.outcome, "failed")
