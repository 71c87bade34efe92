"""The evidence of the parity criterion for a text model."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Self

from ...checks import ParityCheck, ParityMetric
from ...outputs import OutputCheck
from ..probe import ProbePart
from ..situations import Situation
from .agreement import Agreement, TokenComparison
from .answers import Coverage
from .quantisation.quality import QuantisationQuality
from .text_path import TextPath


@dataclass
class SituationParity:
    """The comparisons of the tokens that were generated in one situation."""

    tokens: int
    path: list[TokenComparison] = field(default_factory=list)
    reference: Agreement | None = None
    own_file_on_cpu: Agreement | None = None

    @property
    def equals_the_source(self) -> bool:
        """Whether the source model chose every token too, so the plain runtime need not run."""
        seen = self.reference
        return seen is not None and seen.tokens == self.tokens and seen.top_choice == 1


@dataclass
class TextParity(ParityCheck):
    """The evidence of the parity criterion for a text model."""

    probe: dict[str, list[OutputCheck]] = field(default_factory=dict)
    """The probe's outputs, by what they were compared with."""
    path: list[TokenComparison] = field(default_factory=list)
    """Each prompt's tokens, compared with the plain runtime's."""
    reference: Agreement | None = None
    own_file_on_cpu: Agreement | None = None
    """A quantised model on an accelerator, compared with the same file on the CPU."""
    quantisation: QuantisationQuality = field(default_factory=QuantisationQuality)
    server: Coverage | None = None
    """What was compared, for a backend that may not give token ids."""
    text_path: TextPath = field(default_factory=TextPath)
    left_out: list[str] = field(default_factory=list)
    """The prompts that did not fit in the context."""
    situations: dict[Situation, SituationParity] = field(default_factory=dict)
    not_exercised: dict[Situation, str] = field(default_factory=dict)
    cut_short: list[str] = field(default_factory=list)
    """The situations' requests that got too few tokens."""
    cpu_cannot_run_it: str | None = None
    unverified: list[str] = field(default_factory=list)
    judge_versions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_probe(cls, parts: list[ProbePart]) -> Self:
        parity = cls()
        for part in parts:
            parity.probe.setdefault("its own file on the CPU", []).extend(part.report.outputs)
            parity.probe.setdefault("the source model", []).extend(part.against_source)
            if not part.report.admitted:
                parity.unverified.append(f"The probe's {part.name} was not seen on the device.")
        parity.unverified += [str(each) for _, each in parity.output_checks() if each.ok is None]
        return parity

    def output_checks(self) -> list[tuple[str, OutputCheck]]:
        return [(against, each) for against, checks in self.probe.items() for each in checks]

    def divergences(self) -> list[str]:
        paths = chain(self.path, *(each.path for each in self.situations.values()))
        return [str(each) for each in paths if each.first_divergence is not None]

    def text_faults(self) -> list[str]:
        return self.text_path.faults

    def breaches(self) -> list[str]:
        groups: dict[str, TextParity | SituationParity] = {"": self}
        groups |= {f" in {name}": seen for name, seen in self.situations.items()}
        found = [
            f"Out of bounds against {agreement.judge}{where}: {'; '.join(breaches)}."
            for where, seen in groups.items()
            for agreement in (seen.reference, seen.own_file_on_cpu)
            if agreement and (breaches := agreement.breaches())
        ]
        found += [f"Too few tokens: {each}." for each in self.cut_short]
        return self.quantisation.breaches() + found

    def metrics(self) -> list[ParityMetric]:
        return self.quantisation.metrics()

    def __str__(self) -> str:
        lines = [
            f"the probe against {against}: {', '.join(map(str, checks))}"
            for against, checks in self.probe.items()
            if checks
        ]
        equal = sum(each.first_divergence is None for each in self.path)
        tokens = [f"{equal} of {len(self.path)} match the plain runtime"] if self.path else []
        if self.reference:
            tokens.append(f"{self.reference.top_choice:.1%} top-1 agreement with the source model")
        lines += ["; ".join(tokens), str((self.reference and self.server) or "")]
        if scored := [each.reference.tokens for each in self.situations.values() if each.reference]:
            lines.append(f"{sum(scored)} more tokens compared, in {len(scored)} situations")
        lines.append(str(self.quantisation))
        lines += [f"{name} was not exercised: {why}" for name, why in self.not_exercised.items()]
        if self.left_out:
            lines.append(f"too long for --max-model-len, and left out: {', '.join(self.left_out)}")
        return "\n".join(filter(None, lines))
