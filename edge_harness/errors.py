"""Failures that are reported as a message, never as a traceback."""

from dataclasses import dataclass
from enum import IntEnum


class ExitStatus(IntEnum):
    PASSED = 0
    BROKE = 1
    REFUSED = 2
    FAILED = 3


class HarnessError(Exception):
    """The base class of errors whose message gives the cause and the remedy."""

    code = "harness_error"
    exit_status = ExitStatus.REFUSED


class BadInput(HarnessError):
    """An option, a profile or a request cannot be used as given."""

    code = "bad_input"


@dataclass(frozen=True)
class Refusal:
    """One reason why a model cannot run on a route, with its remedy."""

    code: str
    message: str
    remedy: str
    device: str | None = None

    def __str__(self) -> str:
        return f"{self.code}: {self.message} {self.remedy}"


class Refused(HarnessError):
    """The model cannot run on the route; each refusal says why and what would help."""

    def __init__(self, *refusals: Refusal) -> None:
        super().__init__("\n".join(map(str, refusals)))
        self.refusals = refusals
        self.code = refusals[-1].code


class WorkerError(HarnessError):
    """A worker crashed, hung, broke the protocol or failed a request."""

    code = "worker_failed"
    detail: str | None = None
    """The error message from the worker, without the route name. None if the worker sent none."""
    exit_status = ExitStatus.FAILED


class Unverified(HarnessError):
    """A criterion could not be checked. A test that raises this error is skipped."""

    code = "unverified"
    exit_status = ExitStatus.FAILED
