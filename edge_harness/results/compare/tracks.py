"""Replay earlier runs, to find each series' baseline and its unfixed regressions."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Literal

from .baseline import MAX_RUNS, Baseline, Shift, VariancePool, pool_of
from .runs import CaseRun, Gate, Measurement, MetricKey, RecordedResult, Series

Change = Literal["regressed", "improved", "unchanged", "inconclusive", "incomparable"]
RunResult = tuple[CaseRun, Series, RecordedResult]

_RUNS_TO_CONFIRM_A_GAIN = 2
_MAX_ASSUMED_NOISE = 0.01
_THRESHOLDS_RULED_OUT = 3
"""A metric is `unchanged` only if its interval excludes a change of this many thresholds."""


class Track:
    """The history of one metric in one series. Gated and ungated runs have separate tracks."""

    __slots__ = ("baseline", "first_good", "gains", "last_bad", "last_good", "regressed_in")

    def __init__(self, first: RunResult, max_runs: int | None) -> None:
        self.baseline = Baseline(max_runs)
        self.first_good = self.last_good = first
        self.regressed_in: CaseRun | None = None
        self.last_bad: tuple[RunResult, Measurement] | None = None
        self.gains: list[Measurement] = []

    def classify(
        self, new: Sequence[Measurement], pool: VariancePool, metrics: int, threshold: float
    ) -> tuple[Change, Shift | None]:
        """Return the verdict for the new runs' measurements, and their shift from the baseline."""
        if new[-1].mean <= 0:  # A speed that fell to zero has no logarithm, and needs no test.
            return "regressed", None
        shift = self.baseline.shift(new, pool, metrics, _min_noise(threshold))
        if self.regressed_in and _direction(shift.new - shift.base, new[-1], threshold) < 0:
            return "regressed", shift  # An earlier regression has not recovered.
        return _verdict(shift, new[-1], threshold), shift

    def drifted(
        self, last: Measurement, is_new: bool, metrics: int, threshold: float
    ) -> Shift | None:
        """Return the shift since the first runs, if it is a regression that the last run shows."""
        shift = self.baseline.drift(last if is_new else None, metrics, _min_noise(threshold))
        if not shift or _direction(math.log(last.mean) - shift.base, last, threshold) >= 0:
            return None
        return shift if _verdict(shift, last, threshold) == "regressed" else None

    def is_far_from(self, new: Measurement, threshold: float) -> bool:
        return abs(new.mean / math.exp(self.baseline.level) - 1) > threshold + 1e-12


def _min_noise(threshold: float) -> float:
    return min(_MAX_ASSUMED_NOISE, threshold / 5)


def _direction(distance: float, stats: Measurement, threshold: float) -> int:
    """Return 1 for a gain beyond the threshold, -1 for such a loss, and otherwise 0."""
    if math.log1p(-threshold) - 1e-12 <= distance <= math.log1p(threshold) + 1e-12:
        return 0
    return 1 if (distance > 0) == (stats.metric.better == "higher") else -1


def _verdict(shift: Shift, stats: Measurement, threshold: float) -> Change:
    distance = shift.new - shift.base
    if direction := _direction(distance, stats, threshold):
        if abs(distance) <= shift.margin:
            return "inconclusive"
        return "improved" if direction > 0 else "regressed"
    ruled_out = -math.log1p(-min(_THRESHOLDS_RULED_OUT * threshold, 0.99))
    return "unchanged" if abs(distance) + shift.margin <= ruled_out else "inconclusive"


class Past:
    """The baselines and last outcomes from earlier runs, which must be added oldest first."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self.tracks: dict[tuple[Series, Gate], dict[MetricKey, Track]] = defaultdict(dict)
        self.last_seen: dict[Series, RunResult] = {}
        self.last_conclusive: dict[Series, RunResult] = {}
        self.last_passed: dict[Series, RunResult] = {}

    def add(self, run: CaseRun, is_accepted: bool = False, is_in_group: bool = False) -> None:
        """Add a run. An accepted run replaces the level, and every run of a group joins it."""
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
                    track = known[stats.metric] = Track(source, None if is_in_group else MAX_RUNS)
                    _add_to_baseline(track, stats, source)
                elif is_in_group:
                    _add_to_baseline(track, stats, source)
                elif is_accepted:
                    _reset_baseline(track, [stats], source)
                else:
                    tracks.append((track, stats, source))
                    if track.is_far_from(stats, self.threshold):
                        far.append((track, stats))
        pool = pool_of(each[0].baseline for each in tracks) if far else VariancePool()
        verdicts = {it: it.classify([new], pool, len(tracks), self.threshold)[0] for it, new in far}
        for track, stats, source in tracks:
            if track in verdicts:
                _update(track, stats, source, verdicts[track])
            else:
                _add_to_baseline(track, stats, source)

    def keep_levels_of(self, runs: Collection[CaseRun]) -> None:
        """Drop each track whose level was not last set by one of these runs."""
        for known in self.tracks.values():
            for metric, track in list(known.items()):
                if track.last_good[0] not in runs:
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
    track.first_good = source
    track.last_good, track.regressed_in, track.gains = source, None, []
