"""The result of comparing one metric or outcome, and its wording."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ..wording import change, describe_test, number
from .baseline import Shift
from .changes import Difference
from .runs import SETUP_PARAMS
from .tracks import Change

_WORST_FIRST = ("regressed", "improved", "incomparable", "inconclusive", "unchanged")
_LARGEST_LOG = 30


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
    reason_code: Literal["no_earlier_run", "too_few_runs", "too_noisy", "drift"] | None = None
    ratio: float | None = None
    """The new value divided by the base value."""
    interval: tuple[float, float] | None = None
    detectable: float | None = None
    """The smallest change for the worse that would have been significant, as a fraction."""
    base: float | str | None = None
    new: float | str
    unit: str | None = None
    better: str | None = None
    base_runs: int = 0
    base_run: str | None = None
    """The id of the latest run in the baseline."""
    new_runs: int = 1
    new_run: str
    changes: list[Difference] = []

    def add_shift(self, shift: Shift) -> None:
        """Add the values and the interval, and say why a verdict is inconclusive."""
        self.base, self.base_runs = math.exp(shift.base), shift.base_runs
        if shift.new_runs > 1:
            self.new, self.new_runs = math.exp(shift.new), shift.new_runs
        ratio = self.ratio = float(self.new) / self.base
        margin = min(shift.margin, _LARGEST_LOG)
        self.interval = ratio * math.exp(-margin), ratio * math.exp(margin)
        worse = math.exp(-margin if self.better == "higher" else margin)
        self.detectable = abs(worse - 1)
        if self.verdict == "inconclusive":
            self.reason_code = "too_noisy" if shift.noise_is_measured else "too_few_runs"
            cause = "too noisy" if shift.noise_is_measured else "too few runs to measure the noise"
            self.reason = f"{cause}: could only detect {change(worse)} or worse"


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
