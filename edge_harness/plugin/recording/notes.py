"""Collect one test's evidence, metrics and outcome while the test runs."""

import random
from collections.abc import Iterable
from typing import Any, Literal
from unittest import SkipTest

import numpy as np
import pytest

from ...errors import ExitStatus, HarnessError, Unverified
from ...results.record import Metric, Outcome, to_storable

_MAX_SAMPLES = 10_000
SKIP_ERRORS = (Unverified, SkipTest, pytest.skip.Exception, pytest.xfail.Exception)


class Notes:
    """The `edge_record` fixture."""

    def __init__(self) -> None:
        self.evidence: dict[str, Any] = {}
        self.metrics: dict[str, Metric] = {}
        self.samples: dict[str, list[float]] = {}
        """All samples by name, for the limits. A metric keeps only some of a long list."""
        self.params: dict[str, Any] = {}
        """Extra parameters that identify the test's series."""
        self.graph: str | None = None
        """The file name of the first graph that the test asked for."""
        self.window: dict[str, Any] | None = None
        self.outcome: Outcome | None = None
        self.reason: str | None = None

    def __call__(self, observation: Any = None, /, **evidence: object) -> None:
        """Add a dict, a dataclass or keywords as evidence. The closing table shows `summary`."""
        if observation is not None:
            data = observation.to_json() if hasattr(observation, "to_json") else observation
            plain = to_storable(data)
            self.evidence.update(plain if isinstance(plain, dict) else {"value": plain})
        self.evidence.update({name: to_storable(value) for name, value in evidence.items()})

    def metric(
        self,
        name: str,
        values: Iterable[float],
        *,
        unit: str,
        better: Literal["higher", "lower"],
        definition: str | None = None,
    ) -> None:
        """Record a metric's raw samples, median and p95.

        Only metrics with the same `definition` are compared.
        """
        if better not in ("higher", "lower"):
            raise ValueError(f'better must be "higher" or "lower", not {better!r}')
        if not (isinstance(name, str) and isinstance(unit, str)):
            raise TypeError(f"a metric's name and unit must be text, not {name!r} and {unit!r}")
        samples = self.samples[name] = list(map(float, values))
        if samples:
            median, p95 = map(float, np.percentile(samples, (50, 95)))
            summary = {"median": median, "p95": p95, "count": len(samples)}
            self.evidence["statistics"] = {**self.evidence.get("statistics", {}), name: summary}
        if len(samples) > _MAX_SAMPLES:
            samples = random.Random(0).sample(samples, _MAX_SAMPLES)
        self.metrics[name] = Metric(unit, better, samples, definition and str(definition))


def record_phase(notes: Notes, report: pytest.TestReport, error: BaseException | None) -> None:
    """Record the result of a test's setup, call or teardown. The first failure is kept."""
    if notes.outcome in ("failed", "error"):
        return
    # A failure counts even if the test is marked xfail.
    if report.failed or (error and not isinstance(error, SKIP_ERRORS)):
        notes.outcome, notes.reason, code, status = _failure(report, error)
        notes.evidence["error"] = {"code": code, "exit_status": int(status)}
    elif report.skipped:
        notes.outcome, notes.reason = "skipped", str(error or "skipped")
    elif report.when == "call" and notes.outcome is None:
        notes.outcome = "passed"


def _failure(
    report: pytest.TestReport, error: BaseException | None
) -> tuple[Outcome, str, str, ExitStatus]:
    if isinstance(error, HarnessError):
        return "failed", str(error), error.code, error.exit_status
    if error is None or isinstance(error, AssertionError | pytest.fail.Exception):
        reason = _message(error) if error else report.longreprtext
        return "failed", reason, "failed", ExitStatus.FAILED
    return "error", f"{type(error).__name__}: {error}", "harness_broke", ExitStatus.BROKE


def _message(error: BaseException) -> str:
    """Return an assertion's message, without pytest's explanation of the expression."""
    return str(error).partition("\nassert ")[0].replace("\n  ", "\n")
