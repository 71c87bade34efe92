"""Build the data for the report's charts: one card per benchmark, host, route and setup."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from ..compare.changes import environment_differences
from ..compare.comparison import MetricComparison
from ..compare.runs import SETUP_PARAMS, CaseRun, RecordedResult, Series
from ..record import canonical, to_json
from ..wording import describe_setup, describe_workload, one_line, precision_of

_MAX_RUNS = 200
_MAX_BYTES = 4_000_000
# Upper bounds on the bytes that each item adds to the page, excluding its text.
_POINT_BYTES, _RUN_BYTES, _HEADING_BYTES = 32, 100, 200


class Line(msgspec.Struct, omit_defaults=True):
    unit: str
    better: str
    definition: str | None
    points: list[tuple[int, float, float, int]]
    """Points, newest first: (run index, mean, standard deviation, 1 if the window was dirty)."""
    verdict: str | None = None
    base: float | None = None


class TrendWorkload(msgspec.Struct):
    label: str
    params: dict[str, Any]
    metrics: dict[str, Line]


class Mark(msgspec.Struct, omit_defaults=True):
    id: str
    time: int
    interrupted: bool = False
    notes: list[str] = []
    """Why a window was dirty or a benchmark did not pass."""
    changes: list[str] = []
    """The versions and labels that differ from the run before."""


class Card(msgspec.Struct):
    host: str
    route: str
    model: str
    name: str
    short_model: str
    precision: str
    setup: str
    emulated: bool
    runs: list[Mark]
    """The runs, newest first."""
    workloads: list[TrendWorkload]


class Trends:
    """The chart data. Runs are added newest first, until the page reaches its size limit."""

    def __init__(
        self,
        runs: Sequence[CaseRun],
        comparisons: Iterable[MetricComparison],
        short: Callable[[str], str],
    ) -> None:
        self._short = short
        self.is_cut_short = False
        self._bytes_left = _MAX_BYTES
        self._cards: dict[tuple[str, ...], Card] = {}
        self._places: dict[Series, tuple[Card, TrendWorkload]] = {}
        self._environments: dict[int, bytes] = {}
        for run in reversed(runs):
            for series, result in run.results.items():
                if self._bytes_left > 0 and (result.measurements or run.kind == "benchmark"):
                    self._add(run, series, result)
            if self._bytes_left <= 0:
                self.is_cut_short = True
                break
        self._mark_verdicts(comparisons)
        self.cards = [self._cards[key] for key in sorted(self._cards)]

    def _add(self, run: CaseRun, series: Series, result: RecordedResult) -> None:
        card, workload = self._places.get(series) or self._place(series)
        if not card.runs or card.runs[-1].id != run.run_id:
            if len(card.runs) == _MAX_RUNS:
                self.is_cut_short = True
                return
            self._begin_run(card, run, result)
        mark, is_dirty = card.runs[-1], result.gate == "dirty"
        note = one_line(result.dirty_reason or result.reason or "", 160)
        if note and not mark.notes:
            mark.notes = [note]
            self._bytes_left -= _size(note)
        for stats in result.measurements:
            metric = stats.metric
            if (line := workload.metrics.get(metric.name)) is None:
                line = Line(metric.unit, metric.better, metric.definition, [])
                workload.metrics[metric.name] = line
                self._bytes_left -= _HEADING_BYTES + _size(metric)
            if (line.unit, line.definition) == (metric.unit, metric.definition):
                deviation = abs(stats.mean) * math.sqrt(stats.noise)
                mean, deviation = float(f"{stats.mean:.4g}"), float(f"{deviation:.2g}")
                line.points.append((len(card.runs) - 1, mean, deviation, int(is_dirty)))
                self._bytes_left -= _POINT_BYTES

    def _begin_run(self, card: Card, run: CaseRun, result: RecordedResult) -> None:
        card.runs.append(Mark(run.run_id, int(run.ts.timestamp()), run.closing is None))
        self._bytes_left -= _RUN_BYTES + _size(run.run_id)
        after = self._environments.get(id(card))
        before = self._environments[id(card)] = result.environment
        if after is not None:
            card.runs[-2].changes = [
                one_line(str(change).removeprefix("versions."), 160)
                for change in environment_differences(before, after)
                if change.key.startswith(("versions", "labels", "server"))
            ][:6]
            self._bytes_left -= _size(card.runs[-2].changes)

    def _place(self, series: Series) -> tuple[Card, TrendWorkload]:
        setup = series.setup
        key = (series.host, series.route, series.model, series.name, repr(setup))
        if key not in self._cards:
            emulated = bool(setup.get("emulated"))
            names = self._short(series.model), precision_of(setup), describe_settings(setup)
            self._cards[key] = Card(*key[:4], *names, emulated, [], [])
            self._bytes_left -= _HEADING_BYTES + _size([key, names])
        card = self._cards[key]
        workload = TrendWorkload(describe_workload(series.workload), series.workload, {})
        card.workloads.append(workload)
        self._bytes_left -= _size(workload)
        self._places[series] = card, workload
        return card, workload

    def _mark_verdicts(self, comparisons: Iterable[MetricComparison]) -> None:
        for each in comparisons:
            params = canonical(to_json(each.params))
            place = self._places.get(Series(each.host, each.route, each.model, each.name, params))
            if place and (line := place[1].metrics.get(each.metric)):
                line.verdict = each.verdict
                line.base = each.base if isinstance(each.base, float) else None


def describe_settings(params: dict[str, Any]) -> str:
    """Describe a setup without its precision, which is shown beside the model's name."""
    return describe_setup({it: params.get(it) for it in SETUP_PARAMS if it != "dtype"})


def to_script(data: object) -> str:
    """Encode data as JSON that is safe inside a <script> element."""
    return msgspec.json.encode(data).decode().replace("<", "\\u003c")


def _size(data: object) -> int:
    return len(to_script(data).encode())
