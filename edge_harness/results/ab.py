"""The result of an A/B test, as `--json` and the history hold it. docs/history.md has the keys."""

from typing import Any, Literal

import msgspec

from .history.reading import Entry, evidence_of
from .wording import change

RECORD_NAME = "ab"

AbVerdict = Literal["regressed", "incomparable", "inconclusive", "improved", "unchanged"]
"""The verdicts, worst first."""


class AbSide(msgspec.Struct):
    label: str
    """The side's own settings, such as `threads=2`."""
    route: str
    model: str
    dtype: str | None
    versions: dict[str, str]


class AbComparison(msgspec.Struct, kw_only=True):
    metric: str
    params: dict[str, Any]
    unit: str
    better: Literal["higher", "lower"]
    verdict: AbVerdict
    ratio: float | None = None
    """B divided by A. None if no pair gave this metric."""
    interval: tuple[float, float] | None = None
    """None if there were too few pairs."""
    a: float | None = None
    """The median of A's measurements."""
    b: float | None = None


class AbOutputs(msgspec.Struct):
    agree: bool | None
    """None if the outputs could not be compared."""
    detail: str


class AbResult(msgspec.Struct, kw_only=True):
    a: AbSide
    b: AbSide
    verdict: AbVerdict
    """The worst verdict of the comparisons. The times of a pipeline's stages do not count."""
    comparisons: list[AbComparison]
    outputs: AbOutputs
    threshold: float
    pairs: int
    seconds: float
    in_blocks: bool
    """Whether the sides were loaded in turn, because both did not fit in memory."""
    notes: list[str]

    def __str__(self) -> str:
        changes = (
            f"{it.metric} {it.verdict}" + (f" ({change(it.ratio)})" if it.ratio else "")
            for it in self.comparisons
        )
        return f"{self.b.label} against {self.a.label}: {', '.join(changes)}"


def ab_result_of(entry: Entry) -> AbResult | None:
    """Return the result in an A/B record, or None for any other record."""
    return evidence_of(entry, RECORD_NAME, AbResult)
