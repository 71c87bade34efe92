"""The baseline of a metric, and the confidence interval for a new run's distance from it.

A level is the logarithm of a run's mean, so a difference of levels is a ratio and a variance is
relative. docs/history.md describes the method.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

from scipy import special

from .runs import Measurement

MAX_RUNS = 20
CONFIDENCE = 0.99
"""The probability that all intervals of one comparison contain their true values."""

# In degrees of freedom:
_TRUSTED_HISTORY = 10
_HISTORY_WITHOUT_SAMPLES = 4
_SAMPLES_WITHOUT_HISTORY = 6
_MIN_FREEDOM = 3

_MIN_VARIANCE = 1e-12
_MIN_METRICS_TO_POOL = 8
_MAX_RATIO_TO_POOL = 2.5
_ERRATIC_VARIANCE_RATIO = 16


@dataclass(frozen=True)
class VariancePool:
    """The typical between-run variance of a run's metrics."""

    variance: float = 0
    weight: float = 0
    """The pool's weight in degrees of freedom. It is high if the metrics have similar variances."""


class Baseline:
    """The earlier runs of one metric in one series."""

    __slots__ = ("_levels", "_measurements", "level", "runs")

    def __init__(self) -> None:
        self._measurements: deque[Measurement] = deque(maxlen=MAX_RUNS)
        self._levels: deque[float] = deque(maxlen=MAX_RUNS)
        self.level = 0.0
        self.runs = 0
        """The number of runs in the level. Runs before a `move_to` count only for the variance."""

    def add(self, stats: Measurement) -> None:
        levels = self._levels
        self._measurements.append(stats)
        levels.append(math.log(stats.mean))
        if self.runs == MAX_RUNS:
            self.level = sum(levels) / MAX_RUNS
        else:
            self.runs += 1
            self.level = sum(islice(reversed(levels), self.runs)) / self.runs

    def move_to(self, measurements: Sequence[Measurement]) -> None:
        """Set the level to that of these measurements, and keep the variance of earlier runs."""
        step = sum(math.log(each.mean) for each in measurements) / len(measurements) - self.level
        self._levels = deque((level + step for level in self._levels), MAX_RUNS)
        self.runs = 0
        for stats in measurements:
            self.add(stats)

    def between_runs(self) -> tuple[float, int]:
        """Return the variance of the runs' levels, and its degrees of freedom."""
        count = len(self._levels)
        if count < 2:
            return 0, 0
        scatter = math.dist(self._levels, (sum(self._levels) / count,) * count)
        return scatter * scatter / (count - 1), count - 1

    def within_runs(self) -> tuple[float, int]:
        """Return the variance of the samples within a run, and its degrees of freedom."""
        total, freedom = 0.0, 0
        for stats in self._measurements:
            total += stats.noise * (stats.count - 1)
            freedom += stats.count - 1
        return total / (freedom or 1), freedom

    def is_erratic(self, stats: Measurement) -> bool:
        """Return whether the samples vary far more than earlier samples and runs did."""
        between, freedom = self.between_runs()
        if freedom < _HISTORY_WITHOUT_SAMPLES or stats.noise <= between * stats.count:
            return False
        return stats.noise > _ERRATIC_VARIANCE_RATIO * self.within_runs()[0]

    def margin(
        self, new: Measurement, pool: VariancePool, metrics: int, min_drift: float
    ) -> float | None:
        """Return the half-width of the new level's interval, or None with too few samples."""
        variance, freedom = _shrink(*self.between_runs(), pool)
        within, samples_freedom = self.within_runs()
        count = samples_freedom / len(self._measurements) + 1
        history_freedom = len(self._levels) - 1
        has_samples = samples_freedom + new.count - 1 >= _SAMPLES_WITHOUT_HISTORY
        if not has_samples and history_freedom < _HISTORY_WITHOUT_SAMPLES:
            return None
        if has_samples and history_freedom < _TRUSTED_HISTORY:
            all_freedom = samples_freedom + new.count - 1
            within = (within * samples_freedom + new.noise * (new.count - 1)) / all_freedom
            # A short history cannot show that runs differ little, so some drift is assumed.
            assumed = within / count + max(within / 2, min_drift**2, _MIN_VARIANCE)
            beyond = max(0.0, variance - assumed)
            variance = assumed + beyond
            satterthwaite = 1 / (
                (assumed / variance) ** 2 / min(all_freedom, _TRUSTED_HISTORY)
                + (beyond / variance) ** 2 / max(freedom, _MIN_FREEDOM)
            )
            freedom = max(freedom, min(satterthwaite, _TRUSTED_HISTORY))
        variance = max(variance, within / count, _MIN_VARIANCE)
        for_fewer_samples = max(0.0, within / new.count - within / count)
        of_new = max(variance + for_fewer_samples, new.noise / new.count)
        return _critical(round(freedom), metrics) * math.sqrt(of_new + variance / self.runs)


def pool_of(baselines: Iterable[Baseline]) -> VariancePool:
    """Pool the metrics' variances by empirical Bayes, as in a moderated t-test."""
    logs, expected_scatter = [], 0.0
    for baseline in baselines:
        variance, freedom = baseline.between_runs()
        if variance > _MIN_VARIANCE:
            bias, scatter = _log_variance_moments(freedom)
            logs.append(math.log(variance) - bias)
            expected_scatter += scatter
    count = len(logs)
    if count < _MIN_METRICS_TO_POOL:
        return VariancePool()
    mean = sum(logs) / count
    excess = math.dist(logs, (mean,) * count) ** 2 / (count - 1) - expected_scatter / count
    return VariancePool(math.exp(mean), 2 / excess if excess > 0 else math.inf)


def _shrink(variance: float, freedom: int, pool: VariancePool) -> tuple[float, float]:
    """Shrink a variance towards the pool's. Return the result and its degrees of freedom."""
    # A host's metrics are correlated, so the pool's weight is capped.
    weight = min(pool.weight, 2 * freedom)
    if not weight or variance > _MAX_RATIO_TO_POOL * pool.variance:
        return variance, freedom
    return (variance * freedom + pool.variance * weight) / (freedom + weight), freedom + weight


@cache
def _log_variance_moments(freedom: int) -> tuple[float, float]:
    """Return the bias and the variance of the logarithm of a sample variance."""
    half = freedom / 2
    return float(special.digamma(half)) - math.log(half), float(special.polygamma(1, half))


@cache
def _critical(freedom: int, metrics: int) -> float:
    """Return the critical value of Student's t, with the Bonferroni correction."""
    return -float(special.stdtrit(freedom, (1 - CONFIDENCE) / 2 / metrics))
