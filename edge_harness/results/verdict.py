"""Compute a case's verdict and exit status from its records."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from ..config.settings import CRITERIA
from ..errors import ExitStatus
from .record import Kind, Record

_MILDEST_FIRST = (ExitStatus.PASSED, ExitStatus.REFUSED, ExitStatus.FAILED, ExitStatus.BROKE)


class Verdict(StrEnum):
    """The verdicts, from the best to the worst."""

    PASS = "PASS"
    NOT_RUN = "NOT RUN"
    INCOMPLETE = "INCOMPLETE"
    FAIL = "FAIL"


@dataclass
class CaseResults:
    """The results of one case in one run: either its criteria or its benchmarks."""

    title: str
    """The route's name, followed by the model's name if the route has several models."""
    kind: Kind
    scope: tuple[str, ...] = ()
    """The markers selected with --only."""
    pending: list[str] = field(default_factory=list)
    """The selected tests that have not finished."""
    records: list[Record] = field(default_factory=list)
    route_is_missing: bool = False
    criteria: tuple[str, ...] = CRITERIA
    """The criteria that apply to the route."""
    left_out: list[str] = field(default_factory=list)
    """The user's required tests that were deselected or could not be collected."""
    unchecked_limits: dict[str, str] = field(default_factory=dict)
    """The limits whose metric no test measured, each with the reason."""

    def absent(self) -> list[str]:
        """Return the criteria that were never selected."""
        known = {*self.pending, *(record.name for record in self.records)}
        return [name for name in self.criteria if self.kind == "criterion" and name not in known]

    def failures(self) -> list[Record]:
        return [record for record in self.records if record.outcome in ("failed", "error")]

    @property
    def verdict(self) -> Verdict:
        if self.failures():
            return Verdict.FAIL
        if self.route_is_missing:
            return Verdict.NOT_RUN
        return Verdict.PASS if self._all_passed() and not self.absent() else Verdict.INCOMPLETE

    @property
    def scope_passed(self) -> bool:
        """Whether all required tests passed: those selected by --only, or else all of them."""
        if not self.scope:
            return self.verdict is Verdict.PASS
        marked = {marker for record in self.records for marker in record.markers}
        required = CRITERIA if "m0" in self.scope else self.scope
        covered = marked.issuperset(self.scope) and set(self.absent()).isdisjoint(required)
        return covered and self._all_passed()

    @property
    def exit_status(self) -> ExitStatus:
        if failures := self.failures():
            return worst(ExitStatus(each.evidence["error"]["exit_status"]) for each in failures)
        if self.route_is_missing:
            return ExitStatus.REFUSED
        return ExitStatus.PASSED if self.scope_passed else ExitStatus.FAILED

    def _all_passed(self) -> bool:
        exempt = set(CRITERIA).difference(self.criteria) if self.kind == "criterion" else set()
        outcomes = {
            record.outcome
            for record in self.records
            if not (record.name in exempt and record.outcome == "skipped")
        }
        is_complete = not (self.pending or self.left_out or self.unchecked_limits)
        return is_complete and outcomes == {"passed"}


def worst(statuses: Iterable[ExitStatus]) -> ExitStatus:
    return max(statuses, key=_MILDEST_FIRST.index, default=ExitStatus.PASSED)
