"""A sequential test for paired measurements. It stays valid however often it is looked at.

The test bets against each candidate ratio: it stakes a share of its capital on every pair, and wins
if the pair lies on one side of that ratio. Against the true ratio the bets are fair, so the chance
that the capital ever grows by a factor of 1/alpha is at most alpha (Ville's inequality). The
interval holds the ratios that have not lost that much. A win or loss is capped, so an outlier
counts no more than any other clear pair. See Waudby-Smith and Ramdas, "Estimating means of bounded
random variables by betting" (2024).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.99
"""The probability that the intervals of all metrics contain their true ratios, at all times."""

Better = Literal["higher", "lower"]
PairedVerdict = Literal["regressed", "improved", "unchanged", "inconclusive"]
_Floats = NDArray[np.float64]

_STAKES = np.array([[0.06], [0.12], [0.25], [0.5], [0.75], [0.95]])
"""The capital is split over these stakes. Small stakes find small changes, large ones stop soon."""
_CAP_IN_DEVIATIONS = 2.2  # Median absolute deviations. That is 1.5 standard deviations.
_FIRST_CAP, _FIRST_PAIRS, _MIN_CAP = 0.05, 4, 0.002
_SMALLEST_VALUE = 1e-12  # A speed of zero has no logarithm.
_BISECTIONS = 24


@dataclass(frozen=True)
class Ratio:
    """B divided by A. The interval is 0 to infinity while there are too few pairs."""

    value: float
    low: float
    high: float

    def verdict(self, better: Better, threshold: float) -> PairedVerdict:
        """Return the verdict at a threshold such as 0.05.

        A change must be above the threshold, and shown to be above half of it. Otherwise a test
        that stops at its first chance would often report a small change as a large one.
        """
        if self.value > 1 + threshold and self.low > 1 + threshold / 2:
            return "improved" if better == "higher" else "regressed"
        if self.value < 1 - threshold and self.high < 1 - threshold / 2:
            return "regressed" if better == "higher" else "improved"
        is_within = 1 - threshold <= self.low and self.high <= 1 + threshold
        return "unchanged" if is_within else "inconclusive"


def paired_ratio(a: Sequence[float], b: Sequence[float], metrics: int = 1) -> Ratio:
    """Return the typical ratio of B to A. `metrics` is the number that share the confidence."""
    logs = np.log(np.maximum(b, _SMALLEST_VALUE) / np.maximum(a, _SMALLEST_VALUE))
    caps = _caps(logs)
    needed = math.log(2 * metrics / (1 - CONFIDENCE) * len(_STAKES))

    def gains(candidate: float) -> _Floats:
        return np.clip((logs - candidate) / caps, -1, 1)

    def is_rejected(candidate: float, direction: int) -> bool:
        capitals = np.log1p(_STAKES * (direction * gains(candidate))).sum(axis=1)
        return bool(np.logaddexp.reduce(capitals) >= needed)

    least, most = float((logs - caps).min()), float((logs + caps).max())
    centre = _last_true(lambda it: gains(it).sum() > 0, least, most)
    if not is_rejected(least, +1):  # Even a win in every pair would not be enough.
        return Ratio(math.exp(centre), 0, math.inf)
    low = _last_true(lambda it: is_rejected(it, +1), least, centre)
    high = _last_true(lambda it: is_rejected(it, -1), most, centre)
    return Ratio(math.exp(centre), math.exp(low), math.exp(high))


def _caps(logs: _Floats) -> _Floats:
    """Return the distance at which each pair wins or loses in full.

    A cap depends only on earlier pairs, because a fair bet is placed before the result is known.
    """
    caps, known = np.full(len(logs), _FIRST_CAP), _FIRST_PAIRS
    while known < len(logs):
        deviation = np.median(np.abs(logs[:known] - np.median(logs[:known])))
        caps[known:] = max(_CAP_IN_DEVIATIONS * float(deviation), _MIN_CAP)
        known *= 2
    return caps


def _last_true(holds: Callable[[float], bool], true_at: float, false_at: float) -> float:
    for _ in range(_BISECTIONS):
        middle = (true_at + false_at) / 2
        true_at, false_at = (middle, false_at) if holds(middle) else (true_at, middle)
    return true_at
