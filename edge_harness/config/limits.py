"""Parse a fixed limit on a metric, such as `ttft_s.p95<0.5`."""

import math
import operator
import re
from dataclasses import dataclass

from . import values

STATISTICS = "median, mean, min, max and p0 to p100"
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_LIMIT = re.compile(
    r"(?:(?P<test>[\w.]+):)?(?P<metric>[^<>=]+?)"
    r"(?:\.(?P<statistic>median|mean|min|max|p100|p[0-9]{1,2}(?:\.[0-9]+)?))?"
    r" ?(?P<operator>[<>]=?) ?(?P<bound>[^<>=]+)"
)
_MAX_LENGTH = 200
_EXPECTED = "a metric, one of < <= > >=, and a number, in quotes: 'ttft_s.p95<0.5'"


@dataclass(frozen=True)
class Limit:
    text: str
    test: str | None
    """The only criterion or benchmark that the limit applies to, or None for all of them."""
    metric: str
    statistic: str
    operator: str
    bound: float

    def applies_to(self, test: str) -> bool:
        return self.test in (None, test)

    def allows(self, value: float) -> bool:
        return bool(_OPERATORS[self.operator](value, self.bound))


def parse_limit(text: str) -> Limit:
    """Parse `[TEST:]METRIC[.STATISTIC]<NUMBER`. Raise ValueError as the parsers in `values` do."""
    text = " ".join(text.split())
    if len(text) > _MAX_LENGTH or not (match := _LIMIT.fullmatch(text)):
        raise ValueError(_EXPECTED)
    metric, statistic = match["metric"], match["statistic"] or "median"
    bound = _bound(match["bound"], is_size=metric.endswith("_bytes"))
    return Limit(text, match["test"], metric, statistic, match["operator"], bound)


def limit_texts(value: object) -> tuple[str, ...]:
    """Check a list of limits, or limits separated by commas, and return their texts."""
    return values.list_of(lambda text: parse_limit(str(text)).text)(value)


def _bound(text: str, is_size: bool) -> float:
    try:
        bound = float(text)
    except ValueError:
        bound = values.size(text) if is_size else math.nan
    if not math.isfinite(bound):
        raise ValueError("a limit that ends in a number with no unit, such as 'ttft_s<0.5'")
    return bound
