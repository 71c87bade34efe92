"""Compare new runs with earlier runs, metric by metric."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from ..wording import when
from .baseline import Shift, VariancePool, pool_of
from .changes import Difference, differences, environment_differences
from .comparison import MetricComparison
from .runs import CaseRun, Gate, Measurement, MetricKey, RecordedResult, Series
from .tracks import Change, Past, RunResult, Track, is_conclusive

Pairing = Callable[[Series], Series | None]
"""A function that returns the earlier series to compare a new series with, if any."""
Groups = tuple[Collection[CaseRun], Collection[CaseRun]]
"""The earlier runs that all join the baseline, and the new side's runs before its latest."""


def compare(
    earlier: Iterable[CaseRun],
    new: Sequence[CaseRun],
    threshold: float,
    accepted: Collection[CaseRun] = (),
    pairing: Pairing = lambda series: series,
    with_unfixed: bool = False,
    only_base: Collection[CaseRun] | None = None,
    groups: Groups = ((), ()),
) -> list[MetricComparison]:
    """Compare each outcome and metric of the new runs with the earlier runs.

    `with_unfixed` adds earlier regressions that the new runs did not measure or could not check.
    With `only_base`, only those runs set the baseline's level; the others contribute variance.
    """
    past = Past(threshold)
    for run in earlier:
        past.add(run, run in accepted, run in groups[0])
    if only_base:
        past.keep_levels_of(only_base)
    comparer = _Comparer(past, pairing, new, groups)
    found = [comparison for run in new for comparison in comparer.comparisons(run)]
    return found + (list(comparer.unfixed(new)) if with_unfixed else [])


class _Comparer:
    def __init__(
        self, past: Past, pairing: Pairing, new: Sequence[CaseRun], groups: Groups
    ) -> None:
        self._past, self._pairing, self._finds_drift = past, pairing, not any(groups)
        self._metrics = sum(len(self._tracks(run)) for run in new) or 1
        self._all_metrics = sum(map(len, past.tracks.values()))
        self._changes: dict[tuple[bytes, bytes], list[Difference]] = {}
        self._older = defaultdict[tuple[Series, Gate, MetricKey], list[Measurement]](list)
        for series, result in (each for run in groups[1] for each in run.results.items()):
            for stats in result.measurements if result.outcome == "passed" else ():
                if stats.mean > 0:
                    self._older[series, result.gate, stats.metric].append(stats)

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
            for metric, track in known.items():
                if track in compared:
                    continue
                if track.regressed_in and track.last_bad:
                    yield self._compare_metric(*track.last_bad, VariancePool())
                    continue
                stats = next(it for it in track.last_good[2].measurements if it.metric == metric)
                if shift := track.drifted(stats, False, self._all_metrics, self._past.threshold):
                    yield self._drift(track.last_good, stats, track, shift)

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
        threshold = self._past.threshold
        verdict, shift = track.classify([stats], pool, self._metrics, threshold)
        if shift and (older := self._older.get((series, result.gate, stats.metric))):
            together = track.classify([*older, stats], pool, self._metrics, threshold)
            # Good older runs must not hide a regression in the latest run.
            if together[0] == "regressed" or verdict != "regressed":
                verdict, shift = together
        if track.last_good[0] is new[0] and verdict == "inconclusive":
            verdict = "unchanged"  # The user accepted this very run as the baseline.
        may_drift = verdict != "regressed" and self._finds_drift
        if may_drift and (drift := track.drifted(stats, True, self._all_metrics, threshold)):
            return self._drift(new, stats, track, drift)
        comparison.verdict = verdict
        if not shift:
            comparison.base, comparison.ratio = math.exp(track.baseline.level), 0
            comparison.base_runs = track.baseline.runs
        else:
            comparison.add_shift(shift)
        if verdict == "regressed" and track.regressed_in:
            comparison.reason = f"since {when(track.regressed_in.ts)}"
        return comparison

    def _drift(
        self, new: RunResult, stats: Measurement, track: Track, shift: Shift
    ) -> MetricComparison:
        comparison = self._new_comparison(new, track.first_good, stats.metric.name, stats.mean)
        comparison.unit, comparison.better = stats.metric.unit, stats.metric.better
        comparison.verdict, comparison.reason_code = "regressed", "drift"
        comparison.reason = f"slow drift since {when(track.first_good[0].ts)}"
        comparison.add_shift(shift)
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
