"""What a figure is held against, and how far from it chance alone can take a run.

Levels are logarithms, so a difference is a ratio and a variance is relative.
docs/history.md gives the method, and its error rates.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

from scipy import special

from .runs import Figure

MAX_RUNS = 20
CONFIDENCE = 0.99
"""That all the intervals of one comparison hold at once."""

# In degrees of freedom:
_TRUSTED_HISTORY = 10
_HISTORY_WITHOUT_SAMPLES = 4
_SAMPLES_WITHOUT_HISTORY = 6
_LEAST_FREEDOM = 3

_LEAST_VARIANCE = 1e-12
_LEAST_METRICS_TO_POOL = 8
_UNLIKE_THE_POOL = 2.5
_ERRATIC = 16


@dataclass(frozen=True)
class VariancePool:
    """The variance between runs that is usual among a run's metrics."""

    variance: float = 0
    weight: float = 0
    """In degrees of freedom. It is high where the metrics are alike."""


class Baseline:
    """The earlier runs of one metric in one series."""

    __slots__ = ("_figures", "_levels", "level", "runs")

    def __init__(self) -> None:
        self._figures: deque[Figure] = deque(maxlen=MAX_RUNS)
        self._levels: deque[float] = deque(maxlen=MAX_RUNS)
        self.level = 0.0
        self.runs = 0
        """The runs that give the level. Those from before a `move_to` give only their spread."""

    def add(self, figure: Figure) -> None:
        levels = self._levels
        self._figures.append(figure)
        levels.append(math.log(figure.mean))
        if self.runs == MAX_RUNS:
            self.level = sum(levels) / MAX_RUNS
        else:
            self.runs += 1
            self.level = sum(islice(reversed(levels), self.runs)) / self.runs

    def move_to(self, figures: Sequence[Figure]) -> None:
        step = sum(math.log(each.mean) for each in figures) / len(figures) - self.level
        self._levels = deque((level + step for level in self._levels), MAX_RUNS)
        self.runs = 0
        for figure in figures:
            self.add(figure)

    def between_runs(self) -> tuple[float, int]:
        """The variance of the runs' levels, and its degrees of freedom."""
        count = len(self._levels)
        if count < 2:
            return 0, 0
        scatter = math.dist(self._levels, (sum(self._levels) / count,) * count)
        return scatter * scatter / (count - 1), count - 1

    def within_runs(self) -> tuple[float, int]:
        """The variance of a run's samples, and its degrees of freedom."""
        total, freedom = 0.0, 0
        for figure in self._figures:
            total += figure.noise * (figure.count - 1)
            freedom += figure.count - 1
        return total / (freedom or 1), freedom

    def is_erratic(self, figure: Figure) -> bool:
        """Whether its samples scatter far more than both samples and runs have so far."""
        between, freedom = self.between_runs()
        if freedom < _HISTORY_WITHOUT_SAMPLES or figure.noise <= between * figure.count:
            return False
        return figure.noise > _ERRATIC * self.within_runs()[0]

    def margin(
        self, new: Figure, pool: VariancePool, metrics: int, least_drift: float
    ) -> float | None:
        """Half the width of the interval around the new level. None with too few samples."""
        variance, freedom = _shrink(*self.between_runs(), pool)
        within, samples_freedom = self.within_runs()
        count = samples_freedom / len(self._figures) + 1
        history_freedom = len(self._levels) - 1
        has_samples = samples_freedom + new.count - 1 >= _SAMPLES_WITHOUT_HISTORY
        if not has_samples and history_freedom < _HISTORY_WITHOUT_SAMPLES:
            return None
        if has_samples and history_freedom < _TRUSTED_HISTORY:
            all_freedom = samples_freedom + new.count - 1
            within = (within * samples_freedom + new.noise * (new.count - 1)) / all_freedom
            # A short history cannot show that runs differ little, so some drift is assumed.
            assumed = within / count + max(within / 2, least_drift**2, _LEAST_VARIANCE)
            beyond = max(0.0, variance - assumed)
            variance = assumed + beyond
            satterthwaite = 1 / (
                (assumed / variance) ** 2 / min(all_freedom, _TRUSTED_HISTORY)
                + (beyond / variance) ** 2 / max(freedom, _LEAST_FREEDOM)
            )
            freedom = max(freedom, min(satterthwaite, _TRUSTED_HISTORY))
        variance = max(variance, within / count, _LEAST_VARIANCE)
        for_fewer_samples = max(0.0, within / new.count - within / count)
        of_new = max(variance + for_fewer_samples, new.noise / new.count)
        return _critical(round(freedom), metrics) * math.sqrt(of_new + variance / self.runs)


def pool_of(baselines: Iterable[Baseline]) -> VariancePool:
    """Empirical Bayes, as in a moderated t-test: metrics that vary alike share what they know."""
    logs, expected_scatter = [], 0.0
    for baseline in baselines:
        variance, freedom = baseline.between_runs()
        if variance > _LEAST_VARIANCE:
            bias, scatter = _log_variance_moments(freedom)
            logs.append(math.log(variance) - bias)
            expected_scatter += scatter
    count = len(logs)
    if count < _LEAST_METRICS_TO_POOL:
        return VariancePool()
    mean = sum(logs) / count
    excess = math.dist(logs, (mean,) * count) ** 2 / (count - 1) - expected_scatter / count
    return VariancePool(math.exp(mean), 2 / excess if excess > 0 else math.inf)


def _shrink(variance: float, freedom: int, pool: VariancePool) -> tuple[float, float]:
    # A host's metrics tend to move together, so the pool knows less than its size suggests.
    weight = min(pool.weight, 2 * freedom)
    if not weight:
        return variance, freedom
    if variance > _UNLIKE_THE_POOL * pool.variance:
        return variance, freedom
    return (variance * freedom + pool.variance * weight) / (freedom + weight), freedom + weight


@cache
def _log_variance_moments(freedom: int) -> tuple[float, float]:
    """The bias and the variance of the logarithm of a sample variance."""
    half = freedom / 2
    return float(special.digamma(half)) - math.log(half), float(special.polygamma(1, half))


@cache
def _critical(freedom: int, metrics: int) -> float:
    """Student's t, with Bonferroni's correction."""
    return -float(special.stdtrit(freedom, (1 - CONFIDENCE) / 2 / metrics))
