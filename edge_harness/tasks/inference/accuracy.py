"""Score a model and its reference on the same samples, and bound the ratio of their scores."""

import asyncio
import heapq
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ...errors import Unverified
from ...worker.wire.tensors import Tensors
from .data import Sample, Skipped

log = logging.getLogger(__name__)

_Z = 1.96  # For a two-sided 95% interval.
_LISTED = 50
_PROGRESS_INTERVAL_S = 5.0

Better = Literal["higher", "lower"]


@dataclass(frozen=True)
class Grade:
    """The scores of both models on one sample. A perfect answer scores 1."""

    score: float
    reference_score: float = 1.0
    weight: float = 1.0
    """The sample's weight in the mean score, such as its number of words."""
    answer: str | None = None
    reference: str | None = None
    """The two answers in words. The sample is listed as changed if they or the scores differ."""


class Grader(ABC):
    """Scores the samples one by one. Its memory must not grow with their number."""

    score_name: str
    """What the score is, such as "top-1 accuracy"."""
    min_accuracy: float
    """The default of --min-accuracy."""
    tolerance = 0.0
    """The difference in scores up to which a sample is not listed as changed."""
    unseen_loss = 1.0
    """What the interval allows a sample to lose that was not drawn, if no drawn one lost more."""

    @abstractmethod
    async def grade(self, sample: Sample, answer: Tensors, expected: Tensors) -> Grade:
        """Score the model's answer and the reference's."""

    @abstractmethod
    def metrics(self) -> dict[str, tuple[float, Better]]:
        """Return the metrics of all the samples so far."""

    async def close(self) -> None:  # noqa: B027 - most graders hold nothing
        """Release what the grader loaded."""


@dataclass
class PairedScores:
    """The running sums from which the interval of the ratio of two mean scores follows."""

    largest_loss: float = 1
    count: int = 0
    weight: float = 0
    ours: float = 0
    theirs: float = 0
    ours_squared: float = 0
    theirs_squared: float = 0
    products: float = 0

    def add(self, grade: Grade) -> None:
        ours, theirs = grade.score * grade.weight, grade.reference_score * grade.weight
        self.largest_loss = max(self.largest_loss, min(1, grade.reference_score - grade.score))
        self.count += 1
        self.weight += grade.weight
        self.ours += ours
        self.theirs += theirs
        self.ours_squared += ours**2
        self.theirs_squared += theirs**2
        self.products += ours * theirs

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def interval(self) -> tuple[float, float]:
        """Return the ratio's 95% interval.

        As in Wilson's score interval, a bound has the variance that it would have if it were true:
        the observed variance, plus that of the whole samples that would have to change to reach it.
        So the interval stays wide when no sample differs.
        """
        step = _Z**2 * self._whole_sample / 2
        half = (step + math.sqrt(_Z**2 * self._squared_errors + step**2)) / self.theirs
        return self.ratio - half, self.ratio + half

    def count_to_decide(self, limit: float) -> int | None:
        """Return how many samples like these would leave `limit` outside the interval."""
        gap = abs(self.ours - limit * self.theirs)
        if gap < 1e-9 * self.theirs:
            return None
        variance = self._squared_errors + gap * self._whole_sample
        return math.floor(self.count * _Z**2 * variance / gap**2) + 1

    @property
    def _whole_sample(self) -> float:
        return self.largest_loss * self.weight / self.count

    @property
    def _squared_errors(self) -> float:
        ratio = self.ratio
        return max(
            0, self.ours_squared - 2 * ratio * self.products + ratio**2 * self.theirs_squared
        )


@dataclass
class AccuracyCheck:
    """The evidence of the accuracy criterion."""

    score_name: str
    min_accuracy: float
    skipped: Skipped
    calibration_samples: int = 0
    data: str | None = None
    """What identifies the samples. Metrics are compared only with those of the same samples."""
    samples: int = 0
    score: float | None = None
    reference_score: float | None = None
    ratio: float | None = None
    """The share of the reference's score that the model keeps. None if that score is zero."""
    interval: tuple[float, float] | None = None
    samples_needed: int | None = None
    """About how many more samples would decide an open case."""
    changed_count: int = 0
    changed: list[dict[str, Any]] = field(default_factory=list)
    """The samples whose answer changed, the worst first."""
    metrics: dict[str, tuple[float, Better]] = field(default_factory=dict)

    @property
    def is_too_low(self) -> bool:
        return self.interval is not None and self.interval[1] < self.min_accuracy

    @property
    def doubt(self) -> str | None:
        """The reason why the model is not shown to pass, or None if it is."""
        if not self.samples:
            return "No sample of --data could be read."
        if self.interval is None:
            return "The reference scores nothing on these samples. Check them and their labels."
        if self.interval[0] >= self.min_accuracy:
            return None
        problem = f"--min-accuracy ({self.min_accuracy:g}) is inside the interval."
        if self.samples_needed:
            return f"{problem} About {self.samples_needed:,} more samples would decide."
        return f"{problem} The model is exactly at that limit, so more samples may not decide."

    def to_json(self) -> dict[str, Any]:
        own = {name: it for name, it in vars(self).items() if name not in ("metrics", "skipped")}
        return {**own, "unreadable_count": self.skipped.count, "unreadable": self.skipped.first}

    def __str__(self) -> str:
        lines = []
        if self.interval:
            low, high = self.interval
            lines.append(
                f"{self.score_name} {self.score:.4f} against the reference's "
                f"{self.reference_score:.4f} on {self.samples:,} samples: "
                f"{self.ratio:.1%} kept (95% interval {low:.1%} to {high:.1%})"
            )
        if self.changed:
            worst = ", ".join(it["name"] for it in self.changed[:3])
            lines.append(f"{self.changed_count:,} changed, the worst: {worst}")
        return "\n".join([*lines, *([str(self.skipped)] if self.skipped.count else [])])


async def measure_accuracy(
    check: AccuracyCheck,
    grader: Grader,
    samples: Iterable[tuple[Sample, Tensors]],
    answer_both: Callable[[Tensors], tuple[Tensors, Tensors]],
    total: int,
) -> None:
    """Fill in `check`. `answer_both` returns the model's answer and the reference's."""
    scores, reported_at = PairedScores(grader.unseen_loss), time.monotonic()
    worst: list[tuple[float, int, dict[str, Any]]] = []
    for sample, tensors in samples:
        answer, expected = answer_both(tensors)
        if any(np.isnan(it).any() for it in expected.values() if it.dtype.kind == "f"):
            raise Unverified(f"The reference gives NaN for {sample.name}. Check --reference.")
        grade = await grader.grade(sample, answer, expected)
        scores.add(grade)
        loss = grade.reference_score - grade.score
        if abs(loss) > grader.tolerance or grade.answer != grade.reference:
            check.changed_count += 1
            entry = {"name": sample.name, "label": sample.label, **vars(grade)}
            push = heapq.heappush if len(worst) < _LISTED else heapq.heappushpop
            push(worst, (loss * grade.weight, -scores.count, entry))
        if time.monotonic() > reported_at + _PROGRESS_INTERVAL_S:
            reported_at, progress = time.monotonic(), {"progress": (scores.count, total)}
            log.info("  Scored %d of %d samples", scores.count, total, extra=progress)
        await asyncio.sleep(0)  # The calls block, so a cancel can arrive only here.
    check.samples, check.changed = scores.count, [it for *_, it in sorted(worst, reverse=True)]
    if not scores.weight:
        return
    check.score, check.reference_score = scores.ours / scores.weight, scores.theirs / scores.weight
    check.metrics = grader.metrics()
    if scores.theirs > 0:
        low, high = scores.interval()
        lowest, highest = min(0, scores.ratio), scores.weight / scores.theirs
        check.ratio, check.interval = scores.ratio, (max(low, lowest), min(high, highest))
        if low < check.min_accuracy <= high and (n := scores.count_to_decide(check.min_accuracy)):
            check.samples_needed = max(1, n - scores.count)
