"""Measure how well generated tokens agree with a reference, and define the bounds."""

import math
import re
import statistics
from dataclasses import dataclass, replace

_IDS_SHOWN = 8
STRETCH_TOKENS = 8


@dataclass(frozen=True)
class Bound:
    """The limits on top-1 agreement and on logit margins (`gap` in the field names).

    A logit margin is the reference's highest logit minus its logit for the generated token.
    """

    least_top_choice: float
    mean_gap: float | None
    prompt_gap: float | None
    """The worst prompt's mean margin, so that good prompts cannot hide a bad prompt."""
    largest_gap: float | None
    stretch_gap: float | None = None
    """The worst mean margin of eight tokens in a row, so that good tokens cannot hide garbage."""

    def for_short_requests(self) -> "Bound":
        """Return only the limits that suit a few tokens, where one near tie dominates a mean."""
        return replace(self, least_top_choice=0, mean_gap=None, prompt_gap=None)


# docs/criteria.md explains how the bounds were chosen.
SOURCE_BOUNDS = {
    "float32": Bound(0.99, mean_gap=0.0001, prompt_gap=0.001, largest_gap=0.01, stretch_gap=0.002),
    "float16": Bound(0.97, mean_gap=0.002, prompt_gap=0.01, largest_gap=0.5, stretch_gap=0.1),
    "bfloat16": Bound(0.95, mean_gap=0.004, prompt_gap=0.015, largest_gap=1.0, stretch_gap=0.2),
    "int4": Bound(0.7, mean_gap=0.4, prompt_gap=1.0, largest_gap=None, stretch_gap=4.0),
}
OWN_FILE_BOUND = Bound(0.93, mean_gap=0.02, prompt_gap=0.05, largest_gap=2.0, stretch_gap=0.4)
# By the bits in the name of a GGUF quantisation. With 4 to 6 bits, the int4 bound applies.
_GGUF_BOUNDS = {
    8: Bound(0.85, mean_gap=0.03, prompt_gap=0.15, largest_gap=3.0, stretch_gap=0.8),
    3: Bound(0.5, mean_gap=1.0, prompt_gap=2.5, largest_gap=None, stretch_gap=7.0),
    **dict.fromkeys(
        (1, 2), Bound(0.25, mean_gap=3.0, prompt_gap=5.0, largest_gap=None, stretch_gap=10.0)
    ),
}
_GGUF_BITS = re.compile(r"(?:[it]?q|\w\wfp)(\d)")


def source_bound(precision: str | None) -> Bound | None:
    """Return the bound against the source model, or None if the precision has none."""
    if bits := _GGUF_BITS.match(str(precision)):
        return _GGUF_BOUNDS.get(int(bits[1]), SOURCE_BOUNDS["int4"])
    return SOURCE_BOUNDS.get(str(precision))


@dataclass(frozen=True)
class TokenComparison:
    """One prompt's generated tokens (`ours`), compared with the expected tokens (`theirs`)."""

    prompt: str
    tokens: int
    agreeing_prefix: int
    first_divergence: int | None
    ours: list[int]
    """Eight ids from the divergence on, or from the start if there is none."""
    theirs: list[int]

    def __str__(self) -> str:
        return f"{self.prompt} at token {self.first_divergence}: {self.ours} against {self.theirs}"


def compare(prompt: str, ours: list[int], theirs: list[int]) -> TokenComparison:
    pairs = enumerate(zip(ours, theirs, strict=False))
    prefix = next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    divergence = None if ours == theirs else prefix
    shown = slice(divergence or 0, (divergence or 0) + _IDS_SHOWN)
    return TokenComparison(prompt, len(ours), prefix, divergence, ours[shown], theirs[shown])


@dataclass(frozen=True)
class Agreement:
    """A reference model's scores for all generated tokens, each given the tokens before it."""

    judge: str
    """The name of the reference."""
    tokens: int
    top_choice: float
    mean_gap: float
    prompt_gap: float
    largest_gap: float
    stretch_gap: float
    bound: Bound
    prompts: list[TokenComparison]

    @classmethod
    def of(
        cls, reference: str, gaps: list[list[float]], prompts: list[TokenComparison], bound: Bound
    ) -> "Agreement":
        """Summarise `gaps`, which has one list of logit margins per prompt."""
        # max() can miss a NaN, so treat NaN as infinity.
        gaps = [[math.inf if math.isnan(gap) else gap for gap in each] for each in gaps]
        pooled = [gap for each in gaps for gap in each]
        return cls(
            judge=reference,
            tokens=len(pooled),
            top_choice=pooled.count(0) / len(pooled),
            mean_gap=statistics.fmean(pooled),
            prompt_gap=max(map(statistics.fmean, gaps)),
            largest_gap=max(pooled),
            stretch_gap=max(map(_worst_stretch, gaps)),
            bound=bound,
            prompts=prompts,
        )

    def breaches(self) -> list[str]:
        """Describe each limit that is exceeded."""
        least = self.bound.least_top_choice
        found, stretch = [], f"the worst mean logit margin of {STRETCH_TOKENS} tokens in a row"
        if self.top_choice < least:
            found.append(f"top-1 agreement is {self.top_choice:.1%}, under {least:.0%}")
        for name, seen, most in (
            ("the mean logit margin", self.mean_gap, self.bound.mean_gap),
            ("the worst prompt's mean logit margin", self.prompt_gap, self.bound.prompt_gap),
            ("the largest logit margin", self.largest_gap, self.bound.largest_gap),
            (stretch, self.stretch_gap, self.bound.stretch_gap),
        ):
            if most is not None and seen > most:
                found.append(f"{name} is {seen:.3g}, over {most:g}")
        return found


def _worst_stretch(gaps: list[float]) -> float:
    """Return the highest mean margin of a stretch. A shorter request is padded with zeros."""
    return max(sum(gaps[at : at + STRETCH_TOKENS]) for at in range(len(gaps))) / STRETCH_TOKENS
