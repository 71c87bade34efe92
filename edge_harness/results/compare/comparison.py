"""Compare new runs with earlier runs, metric by metric."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ..wording import change, describe_test, number, when
from .baseline import VariancePool, pool_of
from .changes import Difference, differences, environment_differences
from .runs import SETUP_PARAMS, CaseRun, Measurement, RecordedResult, Series
from .tracks import Change, Past, RunResult, Track, is_conclusive

Pairing = Callable[[Series], Series | None]
"""A function that returns the earlier series to compare a new series with, if any."""

_WORST_FIRST = ("regressed", "improved", "incomparable", "inconclusive", "unchanged")
_LARGEST_LOG = 300


class MetricComparison(msgspec.Struct, kw_only=True):
    host: str
    route: str
    model: str
    name: str
    params: dict[str, Any]
    metric: str
    """The metric's name, or `outcome` when the comparison is about whether the test passed."""
    verdict: Change = "inconclusive"
    reason: str | None = None
    reason_code: Literal["no_earlier_run"] | None = None
    ratio: float | None = None
    """The new value divided by the base value."""
    interval: tuple[float, float] | None = None
    base: float | str | None = None
    new: float | str
    unit: str | None = None
    better: str | None = None
    base_runs: int = 0
    base_run: str | None = None
    """The id of the latest run in the baseline."""
    new_run: str
    changes: list[Difference] = []


def compare(
    earlier: Iterable[CaseRun],
    new: Sequence[CaseRun],
    threshold: float,
    accepted: Collection[CaseRun] = (),
    pairing: Pairing = lambda series: series,
    with_unfixed: bool = False,
    only_base: Collection[CaseRun] | None = None,
) -> list[MetricComparison]:
    """Compare each outcome and metric of the new runs with the earlier runs.

    `with_unfixed` adds earlier regressions that the new runs did not measure or could not check.
    With `only_base`, only those runs set the baseline's level; the others contribute variance.
    """
    past = Past(threshold)
    for run in earlier:
        past.add(run, run in accepted)
    if only_base:
        past.keep_levels_of(only_base)
    comparer = _Comparer(past, pairing, new)
    found = [comparison for run in new for comparison in comparer.comparisons(run)]
    return found + (list(comparer.unfixed(new)) if with_unfixed else [])


@dataclass(frozen=True)
class Wording:
    """The parts of a comparison, formatted for display."""

    test: str
    values: str
    change: str
    interval: str


def wording_of(comparison: MetricComparison) -> Wording:
    workload = {key: it for key, it in comparison.params.items() if key not in SETUP_PARAMS}
    sides = [side for side in (comparison.base, comparison.new) if side is not None]
    values = " → ".join(side if isinstance(side, str) else number(side) for side in sides)
    interval = comparison.interval
    return Wording(
        test=describe_test(comparison.name, workload),
        values=f"{values} {comparison.unit or ''}".strip(),
        change="" if comparison.ratio is None else change(comparison.ratio),
        interval=f"({change(interval[0])} to {change(interval[1])})" if interval else "",
    )


def by_severity(comparisons: Iterable[MetricComparison]) -> list[MetricComparison]:
    """Sort the comparisons with regressions first: failed tests, then the largest changes."""

    def rank(each: MetricComparison) -> tuple[int, float]:
        return _WORST_FIRST.index(each.verdict), -abs(math.log(each.ratio or 1e-300))

    return sorted(comparisons, key=rank)


class _Comparer:
    def __init__(self, past: Past, pairing: Pairing, new: Sequence[CaseRun]) -> None:
        self._past, self._pairing = past, pairing
        self._metrics = sum(len(self._tracks(run)) for run in new) or 1
        self._changes: dict[tuple[bytes, bytes], list[Difference]] = {}

    def comparisons(self, run: CaseRun) -> Iterator[MetricComparison]:
        pool = pool_of(track.baseline for track in self._tracks(run))
        for series, result in run.results.items():
            new = (run, series, result)
            if outcome := self._compare_outcome(new):
                yield outcome
            for stats in result.measurements:
                yield self._compare_metric(new, stats, pool)
            yield from self._dropped_metrics(new)

    def unfixed(self, new: Sequence[CaseRun]) -> Iterator[MetricComparison]:
        """Yield the earlier regressions that the new runs neither confirm nor clear."""
        decided = {key for run in new for key, it in run.results.items() if is_conclusive(run, it)}
        for series, last in self._past.last_conclusive.items():
            outcome = None if series in decided else self._compare_outcome(last)
            if outcome and outcome.verdict == "regressed":
                yield outcome
        compared = {track for run in new for track in self._tracks(run)}
        for known in self._past.tracks.values():
            for track in known.values():
                if track.regressed_in and track.last_bad and track not in compared:
                    yield self._compare_metric(*track.last_bad, VariancePool())

    def _tracks(self, run: CaseRun) -> list[Track]:
        return [
            track
            for series, result in run.results.items()
            for stats in result.measurements
            if (track := self._track(series, result, stats))
        ]

    def _track(self, series: Series, result: RecordedResult, stats: Measurement) -> Track | None:
        base = self._pairing(series)
        if not base or result.outcome != "passed":
            return None
        if stats.mean <= 0 and stats.metric.better == "lower":
            return None
        if base is not series and _is_emulated(base) != _is_emulated(series):
            return None
        return self._past.tracks.get((base, result.gate), {}).get(stats.metric)

    def _compare_outcome(self, new: RunResult) -> MetricComparison | None:
        run, series, result = new
        base = self._pairing(series)
        if not base or base not in self._past.last_seen:
            return None
        seen, passed = self._past.last_seen[base], self._past.last_passed.get(base)
        verdict: Change = "unchanged"
        if result.outcome == "passed":
            if run.kind == "benchmark":
                return None
            verdict = "unchanged" if seen is passed else "improved"
        elif not is_conclusive(run, result):
            if result.measurements:
                return None
            verdict = "incomparable"
        elif passed:
            verdict, seen = "regressed", passed
        comparison = self._new_comparison(new, seen, "outcome", result.outcome)
        comparison.verdict, comparison.reason = verdict, result.reason
        comparison.base = seen[2].outcome
        return comparison

    def _compare_metric(
        self, new: RunResult, stats: Measurement, pool: VariancePool
    ) -> MetricComparison:
        _, series, result = new
        track, base = self._track(series, result, stats), self._pairing(series)
        seen = track.last_good if track else self._past.last_seen.get(base) if base else None
        comparison = self._new_comparison(new, seen, stats.metric.name, stats.mean)
        comparison.unit, comparison.better = stats.metric.unit, stats.metric.better
        if not track:
            if problem := _why_not_comparable(new, stats, seen):
                comparison.verdict, comparison.reason = problem
            else:
                comparison.reason, comparison.reason_code = "no earlier run", "no_earlier_run"
            return comparison
        comparison.verdict, margin = track.classify(
            stats, pool, self._metrics, self._past.threshold
        )
        comparison.base, comparison.base_runs = math.exp(track.baseline.level), track.baseline.runs
        ratio = comparison.ratio = max(stats.mean, 0) / comparison.base
        if margin is not None and margin < _LARGEST_LOG:
            comparison.interval = ratio * math.exp(-margin), ratio * math.exp(margin)
        if comparison.verdict == "inconclusive":
            comparison.reason = "too few samples" if margin is None else "the samples are too noisy"
        elif comparison.verdict == "regressed" and track.regressed_in:
            comparison.reason = f"since {when(track.regressed_in.ts)}"
        return comparison

    def _dropped_metrics(self, new: RunResult) -> Iterator[MetricComparison]:
        _, series, result = new
        seen = self._past.last_passed.get(series) if self._pairing(series) == series else None
        measured = {stats.metric.name for stats in result.measurements}
        for stats in seen[2].measurements if seen and result.outcome == "passed" else ():
            if stats.metric.name not in measured:
                dropped = self._new_comparison(new, seen, stats.metric.name, "none")
                dropped.verdict, dropped.reason = "incomparable", "the metric is no longer measured"
                yield dropped

    def _new_comparison(
        self, new: RunResult, base: RunResult | None, metric: str, value: float | str
    ) -> MetricComparison:
        run, series, _ = new
        return MetricComparison(
            host=series.host,
            route=series.route,
            model=series.model,
            name=series.name,
            params=series.params,
            metric=metric,
            new=value,
            new_run=run.run_id,
            base_run=base[0].run_id if base else None,
            base_runs=1 if base else 0,
            changes=self._changes_between(base, new) if base else [],
        )

    def _changes_between(self, base: RunResult, new: RunResult) -> list[Difference]:
        key = base[2].environment, new[2].environment
        if key not in self._changes:
            self._changes[key] = environment_differences(*key)
        if base[1] == new[1]:
            return self._changes[key]
        return [*differences(_identity(base[1]), _identity(new[1])), *self._changes[key]]


def _why_not_comparable(
    new: RunResult, stats: Measurement, seen: RunResult | None
) -> tuple[Change, str] | None:
    """Return why a metric cannot be compared, or None if no earlier run measured it."""
    _, series, result = new
    if result.gate == "dirty":
        return "incomparable", f"the window was dirty ({result.dirty_reason or 'no reason given'})"
    if result.outcome != "passed":
        return "incomparable", f"the test's outcome is {result.outcome}"
    if stats.mean <= 0:
        return "inconclusive", "a ratio needs values above zero"
    measurements = seen[2].measurements if seen else []
    before = next((it for it in measurements if it.metric.name == stats.metric.name), None)
    if not seen or not before:
        return None
    if seen[2].gate == "dirty":
        return "incomparable", "the earlier window was dirty"
    if before.metric != stats.metric:
        return "incomparable", "the earlier metric has a different definition"
    if seen[2].gate != result.gate:
        return "incomparable", "one run was gated and the other was not"
    if _is_emulated(seen[1]) != _is_emulated(series):
        return "incomparable", "one run was emulated"
    return "inconclusive", "no earlier run passed with a value above zero"


def _is_emulated(series: Series) -> bool:
    return bool(series.params.get("emulated"))


def _identity(series: Series) -> dict[str, Any]:
    return {"host": series.host, "route": series.route, "model": series.model, **series.params}
