"""Statistics over raw samples."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    median: float
    low: float
    high: float


def median_with_interval(samples: Sequence[float], confidence: float = 0.95) -> Estimate:
    """Return the median with a distribution-free confidence interval, based on ranks."""
    ordered, count = sorted(samples), len(samples)
    trimmed, tail = -1, 0
    while (tail := tail + math.comb(count, trimmed + 1)) / 2**count <= (1 - confidence) / 2:
        trimmed += 1
    if trimmed < 0:  # Too few samples to bound the median at all.
        return Estimate(statistics.median(ordered), -math.inf, math.inf)
    return Estimate(statistics.median(ordered), ordered[trimmed], ordered[-1 - trimmed])
