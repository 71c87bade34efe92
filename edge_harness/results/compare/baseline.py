"""The baseline of a metric, and the confidence interval for the distance of new runs from it.

A level is the logarithm of a run's mean, so a difference of levels is a ratio and a variance is
relative. docs/comparing.md describes the method.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from scipy import special

from .runs import Measurement

MAX_RUNS = 20
CONFIDENCE = 0.99
"""The probability that all intervals of one comparison contain their true values."""

# In degrees of freedom, which is one less than the number of runs:
_MEASURED_NOISE, _FAIR_HISTORY, _TRUSTED_HISTORY = 2, 4, 10

_BEYOND_ANY_NOISE = math.log(4)
"""A change by this factor counts even before the noise between runs is known."""
_FIRST_RUNS, _RECENT_RUNS, _MIN_RUNS_FOR_DRIFT = 10, 5, 8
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


@dataclass(frozen=True)
class Shift:
    """The levels of some earlier runs and some new runs."""

    base: float
    new: float
    base_runs: int
    new_runs: int
    margin: float
    """The half-width of the interval around the difference."""
    noise_is_measured: bool


class Baseline:
    """The earlier runs of one metric in one series. Only the last `max_runs` set the level."""

    __slots__ = ("_first", "_levels", "_measurements", "level", "runs")

    def __init__(self, max_runs: int | None = MAX_RUNS) -> None:
        self._measurements: deque[Measurement] = deque(maxlen=max_runs)
        self._levels: deque[float] = deque(maxlen=max_runs)
        self._first: list[Measurement] = []
        self.level = 0.0
        self.runs = 0
        """The number of runs in the level. Runs before a `move_to` count only for the variance."""

    def add(self, stats: Measurement) -> None:
        levels = self._levels
        self._measurements.append(stats)
        levels.append(math.log(stats.mean))
        if self.runs == levels.maxlen:
            self.level = sum(levels) / self.runs
        else:
            self.runs += 1
            self.level += (levels[-1] - self.level) / self.runs
            if self.runs <= _FIRST_RUNS:
                self._first.append(stats)

    def move_to(self, measurements: Sequence[Measurement]) -> None:
        """Set the level to that of these measurements, and keep the variance of earlier runs."""
        step = sum(math.log(each.mean) for each in measurements) / len(measurements) - self.level
        self._levels = deque((level + step for level in self._levels), self._levels.maxlen)
        self.runs, self._first = 0, []
        for stats in measurements:
            self.add(stats)

    def between_runs(self) -> tuple[float, int]:
        """Return the variance of the runs' levels, and its degrees of freedom."""
        freedom = len(self._levels) - 1
        return _scatter(self._levels) / (freedom or 1), freedom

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
        if freedom < _FAIR_HISTORY or stats.noise <= between * stats.count:
            return False
        return stats.noise > _ERRATIC_VARIANCE_RATIO * self.within_runs()[0]

    def shift(
        self, new: Sequence[Measurement], pool: VariancePool, metrics: int, min_noise: float
    ) -> Shift:
        """Compare the new runs with the baseline, by Student's t-test."""
        levels = [math.log(stats.mean) for stats in new]
        measured = len(self._levels) + len(levels) - 2
        variance = (_scatter(self._levels) + _scatter(levels)) / (measured or 1)
        variance, freedom = _shrink(variance, measured, pool)
        within, samples_freedom = self.within_runs()
        count = samples_freedom / len(self._measurements) + 1
        least = within / count
        if measured < _TRUSTED_HISTORY:  # A short history cannot show that runs differ little.
            least += max(within / (2 + measured), min_noise**2)
        variance = max(variance, least, _MIN_VARIANCE)
        of_new = sum(
            max(variance + max(0.0, within / it.count - within / count), it.noise / it.count)
            for it in new
        )
        error = math.sqrt(of_new / len(new) ** 2 + variance / self.runs)
        margin = _BEYOND_ANY_NOISE + _critical(_TRUSTED_HISTORY, metrics) * error
        if is_measured := measured >= _MEASURED_NOISE:
            margin = min(margin, _critical(round(freedom), metrics) * error)
        return Shift(self.level, sum(levels) / len(new), self.runs, len(new), margin, is_measured)

    def drift(self, new: Measurement | None, metrics: int, min_noise: float) -> Shift | None:
        """Compare the most recent runs with the first ones, which a slow drift leaves behind."""
        runs = [*self._measurements, *filter(None, [new])]
        count = self.runs + bool(new)
        if count < _MIN_RUNS_FOR_DRIFT:
            return None
        first = Baseline()
        for stats in self._first[: count // 2]:
            first.add(stats)
        recent = runs[-min(_RECENT_RUNS, count // 2) :]
        return first.shift(recent, VariancePool(), metrics, min_noise)


def _scatter(levels: Sequence[float]) -> float:
    """Return the sum of the squared distances from the mean."""
    return math.dist(levels, (sum(levels) / len(levels),) * len(levels)) ** 2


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
    excess = _scatter(logs) / (count - 1) - expected_scatter / count
    return VariancePool(math.exp(mean), 2 / excess if excess > 0 else math.inf)


def _shrink(variance: float, freedom: int, pool: VariancePool) -> tuple[float, float]:
    """Shrink a variance towards the pool's. Return the result and its degrees of freedom."""
    # A host's metrics are correlated, so the pool cannot stand in for runs that are missing.
    weight = min(pool.weight, 2 * freedom) if freedom >= _FAIR_HISTORY else 0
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
