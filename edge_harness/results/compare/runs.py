"""Group records into runs, keeping only what comparisons and the report need."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PureWindowsPath
from typing import Any, Literal

import msgspec

from ..ab import ab_result_of
from ..diagnosis import diagnosis_of
from ..history.reading import Entry, Samples, as_object
from ..record import Kind, Outcome, canonical
from ..wording import when
from .clocks import BEGINNING, Clocks

Gate = Literal["clean", "dirty", "ungated"]

SETUP_PARAMS = (
    *("variant", "backend", "config", "image", "dtype", "device", "threads", "emulated"),
    *("cuda_graphs", "compile", "genai", "cpu_offload", "prefix_caching", "exact_tg"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_layers", "kv_dtype"),
    "stages",
)
"""The params that describe how a model was served. All other params describe the workload."""
_GRAPH_KEYS = re.compile(rb'"(?:case_model|graphs)"')


class Series(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """The identity of a test across runs: host, route, model, test name and params."""

    host: str
    route: str
    model: str
    name: str
    params_json: bytes

    @property
    def params(self) -> dict[str, Any]:
        return as_object(self.params_json)

    @property
    def setup(self) -> dict[str, Any]:
        params = self.params
        return {key: params[key] for key in SETUP_PARAMS if key in params}

    @property
    def workload(self) -> dict[str, Any]:
        return {key: value for key, value in self.params.items() if key not in SETUP_PARAMS}


class MetricKey(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """The identity of a metric. Measurements are comparable only if their keys are equal."""

    name: str
    unit: str
    better: str
    definition: str | None


class Measurement(msgspec.Struct, gc=False):
    """The summary of one metric's samples in one run."""

    metric: MetricKey
    mean: float
    noise: float
    """The variance of the samples, divided by their squared mean."""
    count: int


class RecordedResult(msgspec.Struct, gc=False):
    outcome: Outcome
    reason: str | None
    gate: Gate
    dirty_reason: str | None
    measurements: list[Measurement]
    environment: bytes
    evidence: msgspec.Raw | None = None
    """The raw evidence. To save memory, only the newest result of a test's series keeps it."""


@dataclass(eq=False, slots=True)
class CaseRun:
    """The results of one case on one host in one run: either its criteria or its benchmarks."""

    host: str
    route: str
    model: str
    kind: Kind
    run_id: str
    ts: datetime
    sort_time: datetime
    """The time that orders the runs. It differs from `ts` only if the host's clock was wrong."""
    position: int
    """The run's place in the history."""
    results: dict[Series, RecordedResult] = field(default_factory=dict)
    repeats: dict[Series, RecordedResult] = field(default_factory=dict)
    """Graph tests that another case of this run also ran. They are compared in that case only."""
    closing: tuple[Series, RecordedResult] | None = None
    """The closing `run` record, or None if the run was interrupted."""

    @property
    def has_wrong_clock(self) -> bool:
        return self.sort_time != self.ts or self.ts == BEGINNING

    @property
    def has_failure(self) -> bool:
        results = [*self.results.values(), *(self.closing[1:] if self.closing else ())]
        return any(result.outcome in ("failed", "error") for result in results)

    @property
    def key(self) -> tuple[str, ...]:
        return self.host, self.route, self.model, self.kind, self.run_id


def gather(entries: Iterable[Entry]) -> list[CaseRun]:
    """Group the records into runs, and return the runs oldest first.

    An A/B test or a diagnosis is no part of a run, so that it cannot replace a failed run as the
    latest one.
    """
    gatherer = _Gatherer()
    for entry in entries:
        if not (ab_result_of(entry) or diagnosis_of(entry)):
            gatherer.add(entry)
    return sorted(gatherer.runs.values(), key=lambda run: run.sort_time)


def clock_warnings(runs: Sequence[CaseRun]) -> list[str]:
    """Return a warning for each host whose dates are impossible, or may hide a failure."""
    warnings = {
        run.host: f"The clock of {run.host} was wrong: run {run.run_id} is dated {when(run.ts)}. "
        "Such runs are ordered by their place in the history. Set that host's clock."
        for run in runs
        if run.has_wrong_clock
    }
    newest = {(run.host, run.route, run.kind): run for run in runs}
    added = {(it.host, it.route, it.kind): it for it in sorted(runs, key=lambda run: run.position)}
    for key, run in added.items():
        if run.run_id != newest[key].run_id and run.has_failure:
            warnings[f"{run.host} {run.route}"] = (
                f"The clock of {run.host} may be wrong: run {run.run_id} of {run.route} failed and "
                f"was added last, but run {newest[key].run_id} has a later date and counts as the "
                "latest. Check that host's clock, and run the route again."
            )
    return list(warnings.values())


def latest(runs: Sequence[CaseRun]) -> list[CaseRun]:
    """Return the cases of each host and route's last acceptance run and last benchmark run."""
    last = {(run.host, run.route, run.kind): run.run_id for run in runs if run.results}
    chosen = (run for run in runs if last.get((run.host, run.route, run.kind)) == run.run_id)
    return sorted(chosen, key=lambda run: (run.host, run.route, run.kind))


def _models_of(entry: Entry) -> tuple[str, str]:
    """Return the model of the record's case, and the model or graph that names its series."""
    model = entry.model or ""
    # The search saves decoding the evidence of every other record.
    match as_object(entry.evidence) if _GRAPH_KEYS.search(entry.evidence) else None:
        case {"case_model": str(case_model)}:
            return case_model, model
        case {"graphs": [{"graph": {"path": str(path)}}, *_]}:  # Written by version 0.1.0.
            return model, PureWindowsPath(path).name
    return model, model


class _Gatherer:
    """A builder of runs. To save memory, values that repeat across records are stored once."""

    def __init__(self) -> None:
        self.runs: dict[tuple[str, ...], CaseRun] = {}
        self._clocks = Clocks()
        self._series: dict[tuple[object, ...], Series] = {}
        self._metric_keys: dict[tuple[object, ...], MetricKey] = {}
        self._environments: dict[bytes, bytes] = {}
        self._newest: dict[tuple[Series, str], tuple[datetime, RecordedResult]] = {}
        self._owners: dict[tuple[Series, str], CaseRun] = {}

    def add(self, entry: Entry) -> None:
        kind = entry.kind
        if kind == "run":
            kind = "benchmark" if entry.name == "benchmarks" else "criterion"
        case_model, model = _models_of(entry)
        key = (entry.host, entry.route, case_model, kind, entry.run_id)
        if (run := self.runs.get(key)) is None:
            sort_time = self._clocks.sort_time(entry.host, entry.ts)
            run = self.runs[key] = CaseRun(*key, entry.ts, sort_time, len(self.runs))
        series, result = self._series_of(entry, model), self._result_of(entry)
        if entry.kind == "run":
            # A copy does not keep the entire line in memory.
            result.evidence = entry.evidence.copy()
            run.closing = series, result
            return
        if result.outcome == "passed" and run.results.get(series, result).outcome != "passed":
            return  # If two tests share a series, a pass must not hide a failure.
        run.results[series] = result
        if model != case_model:
            self._count_once(run, series)
        newest = self._newest.get((series, case_model))
        if newest is None or newest[0] <= run.sort_time:
            result.evidence = entry.evidence
            self._newest[series, case_model] = run.sort_time, result
            if newest:
                newest[1].evidence = None

    def _count_once(self, run: CaseRun, series: Series) -> None:
        """Keep a graph's series in one case of the run: the first, unless a later one failed."""
        owner = self._owners.setdefault((series, run.run_id), run)
        if owner is not run:
            if run.results[series].outcome != "passed":
                self._owners[series, run.run_id], run = run, owner
            run.repeats[series] = run.results.pop(series)

    def _series_of(self, entry: Entry, model: str) -> Series:
        key = (entry.host, entry.route, model, entry.name, bytes(entry.params))
        if (series := self._series.get(key)) is None:
            params = canonical(key[-1]) if as_object(key[-1]) else b"{}"
            series = self._series[key] = Series(*key[:-1], params)
        return series

    def _result_of(self, entry: Entry) -> RecordedResult:
        gate: Gate = "ungated"
        if entry.window is not None:
            gate = "clean" if entry.window.clean else "dirty"
        reasons = entry.window.reasons if entry.window and gate == "dirty" else None
        dirty_reason = "; ".join(map(str, reasons)) if reasons else None
        measured = (self._summarise(name, it) for name, it in (entry.metrics or {}).items() if it)
        stats = list(filter(None, measured))
        environment = bytes(entry.environment)
        environment = self._environments.setdefault(environment, environment)
        return RecordedResult(entry.outcome, entry.reason, gate, dirty_reason, stats, environment)

    def _summarise(self, name: str, samples: Samples) -> Measurement | None:
        values: Any = samples.values or []
        try:
            total = sum(values)
        except TypeError:
            values = [value for value in values if value is not None]
            total = sum(values)
        if not values or not math.isfinite(total):
            return None
        key = (name, samples.unit, samples.better, samples.definition)
        metric = self._metric_keys.get(key) or self._metric_keys.setdefault(key, MetricKey(*key))
        count = len(values)
        mean = total / count
        scatter = math.dist(values, (mean,) * count) / mean if mean else 0.0
        return Measurement(metric, mean, scatter * scatter / (count - 1 or 1), count)
