"""Apply --limit to each test's metrics, and find the limits that no test measured."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from ...bench.capacity import CAPACITY_METRIC
from ...bench.limits import LimitCheck, check_limit
from ...bench.soak import SOAK_UNITS
from ...bench.speeds import METRICS
from ...config.limits import STATISTICS, Limit, parse_limit
from ...config.settings import CRITERIA
from ...errors import BadInput, Unverified
from ...results.history.reading import read_history
from ...results.record import Kind, Record
from ...tasks.task import Case, Task, installed_tasks
from ..recording.notes import SKIP_ERRORS, Notes

# The metrics of the built-in tests that do not come from a task.
_SHARED_METRICS: dict[str, Iterable[str]] = {
    "startup": ["ready_s"],
    "memory": ["peak_bytes"],
    "sweep": METRICS,
    "graph": ["time_s"],
    "soak": [*SOAK_UNITS, "memory_growth_bytes"],
    "capacity": [CAPACITY_METRIC],
}


@contextmanager
def enforcing_limits(case: Case, test: str, notes: Notes) -> Iterator[None]:
    """Check the limits when the test's body ends. A broken limit fails the test."""

    def check() -> list[LimitCheck]:
        measured = ((it, _samples(notes, it.metric)) for it in _limits(case) if it.applies_to(test))
        if checks := [check_limit(it, samples) for it, samples in measured if samples is not None]:
            notes(limits=checks)
        return checks

    try:
        yield
    except SKIP_ERRORS:
        _fail_if_broken(check())
        raise
    except BaseException:
        check()
        raise
    _fail_if_broken(checks := check())
    if unchecked := [str(each) for each in checks if each.ok is None]:
        raise Unverified(f"{' '.join(unchecked)} The metric has no samples, or one is not finite.")


@dataclass(frozen=True)
class CaseLimits:
    """The limits of one case in one run."""

    case: Case
    from_profile: bool
    has_own_tests: bool

    def refuse_unknown(self) -> None:
        """Raise BadInput for an unknown metric, unless a test may record undeclared metrics."""
        if not self.has_own_tests and self.case.task.metrics is not None:
            self.refuse_unrecorded([])

    def refuse_unrecorded(self, records: Sequence[Record]) -> None:
        """Raise BadInput for a metric that is not declared, in `records` or in the history."""
        known = {*_declared(), *(name for record in records for name in record.metrics)}
        for limit in self._unmeasured(records):
            if limit.metric not in known and limit.metric not in self._recorded():
                hint = f" The statistics are {STATISTICS}." if "." in limit.metric else ""
                raise BadInput(
                    f"The limit {limit.text} names no known metric.{hint} The known metrics are: "
                    f"{', '.join(sorted({*known, *self._recorded()}))}."
                )

    def unchecked(self, records: Sequence[Record], kind: Kind, is_last: bool) -> dict[str, str]:
        """Return the limits that the case's tests of this kind had to check, each with a reason.

        `records` has all of the case's records so far. `is_last` is whether no more will follow.
        """
        found = {}
        for limit in self._unmeasured(records):
            tests = _tests_measuring(limit.metric, self.case.task)
            is_ours = any((test in CRITERIA) == (kind == "criterion") for test in tests)
            if is_ours or (is_last and not self._is_for_another_run(limit, kind)):
                remedy = f" It comes from: {', '.join(tests)}." if tests else ""
                who = f"No test named {limit.test}" if limit.test else "No test"
                found[limit.text] = f"{who} measured {limit.metric} in this run.{remedy}"
        return found

    def _is_for_another_run(self, limit: Limit, kind: Kind) -> bool:
        """Return whether the profile has the limit for another command or kind of model."""
        if not self.from_profile:
            return False
        if limit.metric in _declared():
            return True
        kinds = self._recorded().get(limit.metric)
        is_complete = not self.has_own_tests and self.case.task.metrics is not None
        return kinds is not None and (is_complete or kind not in kinds)

    def _unmeasured(self, records: Sequence[Record]) -> list[Limit]:
        checked = {check.limit for record in records for check in limit_checks(record)}
        return [limit for limit in _limits(self.case) if limit.text not in checked]

    def _recorded(self) -> dict[str, set[Kind]]:
        history = self.case.route.settings.history
        return _kinds_by_metric(history, history.stat().st_size) if history.is_file() else {}


def limit_checks(record: Record) -> list[LimitCheck]:
    """Return the record's `evidence.limits`. A test may use that name for data of its own."""
    with suppress(TypeError):
        return [LimitCheck(**each) for each in record.evidence.get("limits", ())]
    return []


def _limits(case: Case) -> list[Limit]:
    return [parse_limit(text) for text in case.route.settings.limit]


def _samples(notes: Notes, name: str) -> list[float] | None:
    """Return a metric's samples, or else a number from the evidence, or else None."""
    if name in notes.samples:
        return notes.samples[name]
    value = notes.evidence.get(name)
    return [value] if isinstance(value, int | float) and not isinstance(value, bool) else None


def _fail_if_broken(checks: list[LimitCheck]) -> None:
    if broken := [str(check) for check in checks if check.ok is False]:
        pytest.fail("\n".join(broken), pytrace=False)


def _metrics_of(task: Task) -> dict[str, set[str]]:
    """Return the metrics of each criterion and benchmark of the task."""
    own = task.metrics or {}
    tests = (*task.criteria, *task.benchmarks)
    return {test: {*_SHARED_METRICS.get(test, ()), *own.get(test, ())} for test in tests}


def _tests_measuring(metric: str, task: Task) -> list[str]:
    return [test for test, names in _metrics_of(task).items() if metric in names]


def _declared() -> set[str]:
    return {
        it for task in installed_tasks() for names in _metrics_of(task).values() for it in names
    }


@cache
def _kinds_by_metric(history: Path, size: int) -> dict[str, set[Kind]]:
    """Return the metrics in the history. `size` makes the cache notice new records."""
    kinds: dict[str, set[Kind]] = {}
    for entry, _ in read_history(history, require_records=False):
        for name in entry.metrics or ():
            kinds.setdefault(name, set()).add(entry.kind)
    return kinds
