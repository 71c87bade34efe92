"""Check a metric's samples against a fixed limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..config.limits import Limit

_PERCENTILES = {"min": 0, "median": 50, "max": 100}


@dataclass(frozen=True)
class LimitCheck:
    """An item of `evidence.limits`. `value` and `ok` are None if the metric was not measured."""

    limit: str
    value: float | None = None
    ok: bool | None = None

    def __str__(self) -> str:
        if self.value is None:
            return f"The limit {self.limit} was not checked."
        verb = "is within" if self.ok else "breaks"
        return (
            f"{self.value:,.{12 if abs(self.value) >= 1e4 else 4}g} {verb} the limit {self.limit}."
        )


def check_limit(limit: Limit, samples: Sequence[float]) -> LimitCheck:
    """Compare the limit's statistic with its bound. One NaN or infinite sample is not a value."""
    if not samples or not all(map(math.isfinite, samples)):
        return LimitCheck(limit.text)
    if limit.statistic == "mean":
        value = float(np.mean(samples))
    else:
        name = limit.statistic
        percentile = _PERCENTILES[name] if name in _PERCENTILES else float(name.removeprefix("p"))
        value = float(np.percentile(samples, percentile))
    return LimitCheck(limit.text, value, limit.allows(value))
