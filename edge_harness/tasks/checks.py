"""The results of the parity and placement checks, in the same form for every task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from ..sessions.placement import Placement
from .outputs import OutputCheck


@dataclass(frozen=True)
class ParityMetric:
    name: str
    value: float
    unit: str
    better: Literal["higher", "lower"]
    definition: str | None = None


class ParityCheck(ABC):
    """The result of a parity check. A subclass is a dataclass, and its fields are the evidence."""

    unverified: list[str]
    """Each comparison that could not be made, with the reason."""

    @abstractmethod
    def output_checks(self) -> list[tuple[str, OutputCheck]]:
        """Return each compared tensor, with a description of its reference."""

    def divergences(self) -> list[str]:
        """Describe each input on which the plain runtime gives another result."""
        return []

    def text_faults(self) -> list[str]:
        """Describe each difference from the reference in how text is encoded or decoded."""
        return []

    def breaches(self) -> list[str]:
        """Describe each bound that the distance from a reference model exceeds."""
        return []

    @property
    def has_wrong_values(self) -> bool:
        """Whether the model computed something wrong, which `diagnose` can look for."""
        is_wrong = any(output.ok is False for _, output in self.output_checks())
        return is_wrong or bool(self.breaches())

    def metrics(self) -> list[ParityMetric]:
        """Return the values that the history follows from run to run."""
        return []


@dataclass
class PlacementCheck:
    """Where each part of a model ran."""

    parts: dict[str, Placement] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    """The parts that did not run at all, each with the reason."""
    evidence: dict[str, Any] = field(default_factory=dict)
    note: str | None = None
    minimums: dict[str, float] = field(default_factory=dict)
    """The parts that have their own --min-placement, as a pipeline's stages do."""

    def to_json(self) -> dict[str, Any]:
        return self.evidence

    def __str__(self) -> str:
        lines = [f"{part}: {placement}" for part, placement in self.parts.items()]
        return "\n".join(filter(None, [*lines, self.note]))
