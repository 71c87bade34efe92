"""Replaying earlier runs, to learn where each series stands and which are still regressed."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from .baseline import Baseline, VariancePool, pool_of
from .runs import CaseRun, Figure, Gate, Measure, RecordedResult, Series

Change = Literal["regressed", "improved", "unchanged", "inconclusive", "incomparable"]
Sighting = tuple[CaseRun, Series, RecordedResult]

_RUNS_TO_CONFIRM_A_GAIN = 2
_MOST_DRIFT_ASSUMED = 0.01
_THRESHOLDS_RULED_OUT = 3
"""`unchanged` takes an interval that rules out a change of this many thresholds."""


class Track:
    """One metric of one series, under one definition, either gated or not."""

    __slots__ = ("baseline", "gains", "last_bad", "last_good", "regressed_in")

    def __init__(self) -> None:
        self.baseline = Baseline()
        self.last_good: Sighting | None = None
        self.regressed_in: CaseRun | None = None
        self.last_bad: tuple[Sighting, Figure] | None = None
        self.gains: list[Figure] = []

    def judge(
        self, new: Figure, pool: VariancePool, metrics: int, threshold: float
    ) -> tuple[Change, float | None]:
        """The verdict, and the margin of the ratio's logarithm."""
        least_drift = min(_MOST_DRIFT_ASSUMED, threshold / 5)
        margin = self.baseline.margin(new, pool, metrics, least_drift)
        shift = math.log(new.mean) - self.baseline.level
        is_worse = (shift < 0) == (new.measure.better == "higher")
        is_large = self.is_far_from(new, threshold)
        if is_large and is_worse and self.regressed_in:
            return "regressed", margin  # It was proved once, and has not come back.
        if margin is None:
            return "inconclusive", None
        if is_large and abs(shift) > margin:
            return "regressed" if is_worse else "improved", margin
        is_tight = abs(shift) + margin <= -math.log1p(-min(_THRESHOLDS_RULED_OUT * threshold, 0.99))
        return "unchanged" if is_tight and not is_large else "inconclusive", margin

    def is_far_from(self, new: Figure, threshold: float) -> bool:
        return abs(new.mean / math.exp(self.baseline.level) - 1) > threshold + 1e-12


class Past:
    """All that the earlier runs say. Give it the runs oldest first."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self.tracks: dict[tuple[Series, Gate], dict[Measure, Track]] = defaultdict(dict)
        self.last_seen: dict[Series, Sighting] = {}
        self.last_telling: dict[Series, Sighting] = {}
        self.last_passed: dict[Series, Sighting] = {}

    def add(self, run: CaseRun, is_accepted: bool = False) -> None:
        """An accepted run sets the level, whatever came before it."""
        tracks, far = [], []
        for series, result in run.results.items():
            sighting = self.last_seen[series] = (run, series, result)
            if is_accepted:
                self._forgive(series)
            if is_telling(run, result):
                self.last_telling[series] = sighting
            if result.outcome != "passed":
                continue
            self.last_passed[series] = sighting
            if result.gate == "dirty":
                continue
            known = self.tracks[series, result.gate]
            for figure in result.figures:
                if figure.mean <= 0:
                    continue
                track = known.get(figure.measure)
                if track is None:
                    track = known[figure.measure] = Track()
                    _settle(track, figure, sighting)
                elif is_accepted:
                    _move(track, [figure], sighting)
                else:
                    tracks.append((track, figure, sighting))
                    if track.is_far_from(figure, self.threshold):
                        far.append((track, figure))
        verdicts = self._judge(far, [each[0] for each in tracks]) if far else {}
        for track, figure, sighting in tracks:
            if track in verdicts:
                _weigh(track, figure, sighting, verdicts[track])
            else:
                _settle(track, figure, sighting)

    def keep_levels_of(self, runs: Collection[CaseRun]) -> None:
        """Forget each level that one of these runs did not set."""
        for known in self.tracks.values():
            for measure, track in list(known.items()):
                if not track.last_good or track.last_good[0] not in runs:
                    del known[measure]

    def _forgive(self, series: Series) -> None:
        """The levels stay, since the accepted run may have measured none to take their place."""
        self.last_passed.pop(series, None)
        for gate in ("clean", "ungated"):
            for track in self.tracks[series, gate].values():
                track.regressed_in = None

    def _judge(self, far: list[tuple[Track, Figure]], tracks: list[Track]) -> dict[Track, Change]:
        pool = pool_of(track.baseline for track in tracks)
        return {it: it.judge(figure, pool, len(tracks), self.threshold)[0] for it, figure in far}


def is_telling(run: CaseRun, result: RecordedResult) -> bool:
    """Whether the outcome says if the test holds. A skipped or disturbed benchmark's does not."""
    is_undisturbed_failure = result.outcome != "skipped" and result.gate != "dirty"
    return run.kind == "criterion" or result.outcome == "passed" or is_undisturbed_failure


def _weigh(track: Track, figure: Figure, sighting: Sighting, verdict: Change) -> None:
    """Keep a run out of the baseline if it would blind later comparisons."""
    if verdict == "regressed":
        track.regressed_in, track.gains = track.regressed_in or sighting[0], []
        track.last_bad = sighting, figure
    elif verdict == "improved":
        track.regressed_in = None
        track.gains.append(figure)
        if len(track.gains) == _RUNS_TO_CONFIRM_A_GAIN:
            _move(track, track.gains, sighting)
    elif not track.baseline.is_erratic(figure):
        _settle(track, figure, sighting)


def _settle(track: Track, figure: Figure, sighting: Sighting) -> None:
    track.baseline.add(figure)
    track.last_good, track.regressed_in, track.gains = sighting, None, []


def _move(track: Track, figures: list[Figure], sighting: Sighting) -> None:
    track.baseline.move_to(figures)
    track.last_good, track.regressed_in, track.gains = sighting, None, []
