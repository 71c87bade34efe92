"""Replay earlier runs, to find each series' baseline and its unfixed regressions."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from .baseline import Baseline, VariancePool, pool_of
from .runs import CaseRun, Gate, Measurement, MetricKey, RecordedResult, Series

Change = Literal["regressed", "improved", "unchanged", "inconclusive", "incomparable"]
RunResult = tuple[CaseRun, Series, RecordedResult]

_RUNS_TO_CONFIRM_A_GAIN = 2
_MAX_ASSUMED_DRIFT = 0.01
_THRESHOLDS_RULED_OUT = 3
"""A metric is `unchanged` only if its interval excludes a change of this many thresholds."""


class Track:
    """The history of one metric in one series. Gated and ungated runs have separate tracks."""

    __slots__ = ("baseline", "gains", "last_bad", "last_good", "regressed_in")

    def __init__(self) -> None:
        self.baseline = Baseline()
        self.last_good: RunResult | None = None
        self.regressed_in: CaseRun | None = None
        self.last_bad: tuple[RunResult, Measurement] | None = None
        self.gains: list[Measurement] = []

    def classify(
        self, new: Measurement, pool: VariancePool, metrics: int, threshold: float
    ) -> tuple[Change, float | None]:
        """Return the verdict for a new measurement, and the margin of the log ratio."""
        if new.mean <= 0:  # A speed that fell to zero has no logarithm, and needs no statistics.
            return "regressed", None
        min_drift = min(_MAX_ASSUMED_DRIFT, threshold / 5)
        margin = self.baseline.margin(new, pool, metrics, min_drift)
        shift = math.log(new.mean) - self.baseline.level
        is_worse = (shift < 0) == (new.metric.better == "higher")
        is_large = self.is_far_from(new, threshold)
        if is_large and is_worse and self.regressed_in:
            return "regressed", margin  # An earlier regression has not recovered.
        if margin is None:
            return "inconclusive", None
        if is_large and abs(shift) > margin:
            return "regressed" if is_worse else "improved", margin
        is_tight = abs(shift) + margin <= -math.log1p(-min(_THRESHOLDS_RULED_OUT * threshold, 0.99))
        return "unchanged" if is_tight and not is_large else "inconclusive", margin

    def is_far_from(self, new: Measurement, threshold: float) -> bool:
        return abs(new.mean / math.exp(self.baseline.level) - 1) > threshold + 1e-12


class Past:
    """The baselines and last outcomes from earlier runs, which must be added oldest first."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self.tracks: dict[tuple[Series, Gate], dict[MetricKey, Track]] = defaultdict(dict)
        self.last_seen: dict[Series, RunResult] = {}
        self.last_conclusive: dict[Series, RunResult] = {}
        self.last_passed: dict[Series, RunResult] = {}

    def add(self, run: CaseRun, is_accepted: bool = False) -> None:
        """Add a run. An accepted run replaces the baseline's level."""
        tracks, far = [], []
        for series, result in run.results.items():
            source = self.last_seen[series] = (run, series, result)
            if is_accepted:
                self._clear_regressions(series)
            if is_conclusive(run, result):
                self.last_conclusive[series] = source
            if result.outcome != "passed":
                continue
            self.last_passed[series] = source
            if result.gate == "dirty":
                continue
            known = self.tracks[series, result.gate]
            for stats in result.measurements:
                track = known.get(stats.metric)
                if stats.mean <= 0:
                    if track and stats.metric.better == "higher":
                        if is_accepted:
                            del known[stats.metric]
                        else:
                            _update(track, stats, source, "regressed")
                elif track is None:
                    track = known[stats.metric] = Track()
                    _add_to_baseline(track, stats, source)
                elif is_accepted:
                    _reset_baseline(track, [stats], source)
                else:
                    tracks.append((track, stats, source))
                    if track.is_far_from(stats, self.threshold):
                        far.append((track, stats))
        pool = pool_of(each[0].baseline for each in tracks) if far else VariancePool()
        verdicts = {it: it.classify(new, pool, len(tracks), self.threshold)[0] for it, new in far}
        for track, stats, source in tracks:
            if track in verdicts:
                _update(track, stats, source, verdicts[track])
            else:
                _add_to_baseline(track, stats, source)

    def keep_levels_of(self, runs: Collection[CaseRun]) -> None:
        """Drop each track whose level was not last set by one of these runs."""
        for known in self.tracks.values():
            for metric, track in list(known.items()):
                if not track.last_good or track.last_good[0] not in runs:
                    del known[metric]

    def _clear_regressions(self, series: Series) -> None:
        """Clear the series' regressions. Keep its levels: the accepted run may have no metrics."""
        self.last_passed.pop(series, None)
        for gate in ("clean", "ungated"):
            for track in self.tracks[series, gate].values():
                track.regressed_in = None


def is_conclusive(run: CaseRun, result: RecordedResult) -> bool:
    """Return whether the outcome counts. A skipped or disturbed benchmark's outcome does not."""
    is_undisturbed_failure = result.outcome != "skipped" and result.gate != "dirty"
    return run.kind == "criterion" or result.outcome == "passed" or is_undisturbed_failure


def _update(track: Track, stats: Measurement, source: RunResult, verdict: Change) -> None:
    """Update the track, keeping regressed and erratic runs out of the baseline."""
    if verdict == "regressed":
        track.regressed_in, track.gains = track.regressed_in or source[0], []
        track.last_bad = source, stats
    elif verdict == "improved":
        track.regressed_in = None
        track.gains.append(stats)
        if len(track.gains) == _RUNS_TO_CONFIRM_A_GAIN:
            _reset_baseline(track, track.gains, source)
    elif not track.baseline.is_erratic(stats):
        _add_to_baseline(track, stats, source)


def _add_to_baseline(track: Track, stats: Measurement, source: RunResult) -> None:
    track.baseline.add(stats)
    track.last_good, track.regressed_in, track.gains = source, None, []


def _reset_baseline(track: Track, measurements: list[Measurement], source: RunResult) -> None:
    track.baseline.move_to(measurements)
    track.last_good, track.regressed_in, track.gains = source, None, []
