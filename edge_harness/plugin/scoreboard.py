"""Collect each case's records until its verdict is known, and derive the exit status."""

import pytest

from ..errors import BadInput, ExitStatus
from ..results.history import writing as history
from ..results.record import Kind, Record
from ..results.verdict import CaseResults, worst
from ..routes.table import Config
from .collection import UNCOLLECTED
from .measuring.limits import CaseLimits
from .recording.cases import Cases
from .recording.items import (
    CaseKey,
    case_of,
    is_built_in,
    kind_of,
    markers_of,
    name_of,
    params_of,
    uses,
)
from .recording.notes import Notes
from .recording.recorder import Recorder
from .recording.selection import Selection


class Scoreboard:
    """The results of each case's criteria, and of its benchmarks."""

    def __init__(
        self, config: Config, cases: Cases, selection: Selection, recorder: Recorder
    ) -> None:
        self._config, self._cases = config, cases
        self._selection, self._recorder = selection, recorder
        self.results: dict[tuple[CaseKey, Kind], CaseResults] = {}
        self._limits: dict[CaseKey, CaseLimits] = {}
        self._closed: set[tuple[CaseKey, Kind]] = set()
        self._recorded: set[pytest.Item] = set()

    def open(self, session: pytest.Session, key: CaseKey, kind: Kind) -> None:
        """Start to expect the case's tests of this kind. Raise BadInput if they must not run."""
        case, items = self._cases[key], [it for it in session.items if case_of(it) == key]
        settings = case.route.settings
        has_own_tests = not all(map(is_built_in, items))
        self._limits[key] = CaseLimits(case, "limit" not in self._config.given, has_own_tests)
        history.check_writable(settings.history)
        self._limits[key].refuse_unknown()
        has_several = key.test_id != key.route
        title = f"{key.route}, {settings.model}" if has_several else key.route
        names = [name_of(it) for it in items if kind_of(it) == kind]
        results = CaseResults(title, kind, pending=names, criteria=case.criteria)
        results.left_out += session.config.stash.get(UNCOLLECTED, [])
        if kind == "criterion":
            results.scope = settings.only
            results.left_out += self._selection.dropped_criteria(session, key)
        self.results[key, kind] = results

    def is_open(self, key: CaseKey, kind: Kind) -> bool:
        return (key, kind) in self.results and (key, kind) not in self._closed

    def record(self, item: pytest.Item, key: CaseKey, notes: Notes) -> None:
        """Record a test. The last test of a case closes its results."""
        case, results = self._cases[key], self.results[key, kind_of(item)]
        model = case.route.settings.model
        if notes.graph:
            notes(case_model=model)
        record = self._recorder.write(
            case,
            {**params_of(item), **self._selection.file_param(item), **notes.params},
            uses_model=uses(item, "edge_trial"),
            model=notes.graph if notes.graph and not uses(item, "edge_engine") else model,
            kind=results.kind,
            name=name_of(item),
            outcome=notes.outcome or "skipped",
            reason=notes.reason,
            markers=markers_of(item),
            metrics=notes.metrics,
            window=notes.window,
            evidence=notes.evidence,
        )
        results.records.append(record)
        if item not in self._recorded:  # Another plugin may run a test twice.
            self._recorded.add(item)
            results.pending.remove(name_of(item))
        results.route_is_missing = not case.route.available
        if not results.pending:
            self._close(key, results.kind)

    def close_unfinished(self) -> None:
        for key, kind in self.results:
            if self.is_open(key, kind):
                self._close(key, kind)

    def records_of(self, key: CaseKey) -> list[Record]:
        of_case = (results for (each, _), results in self.results.items() if each == key)
        return [record for results in of_case for record in results.records]

    def counted_results(self) -> list[tuple[CaseKey, CaseResults]]:
        """Return the results that decide the exit status.

        With `--route all`, unavailable routes are ignored, unless every route is unavailable.
        """
        none_ran = all(results.route_is_missing for results in self.results.values())
        return [
            (key, results)
            for (key, _), results in self.results.items()
            if none_ran or not results.route_is_missing or self._config.was_named(key.route)
        ]

    def exit_status(self) -> ExitStatus:
        statuses = [results.exit_status for _, results in self.counted_results()]
        return worst([*statuses, *([ExitStatus.REFUSED] if self._recorder.failure else [])])

    def problems(self) -> tuple[list[str], BadInput | None]:
        """Return what fails the run besides its tests, and the bad input behind that, if any.

        A limit on an unknown metric is bad input only if no test failed.
        """
        problems = [str(self._recorder.failure)] if self._recorder.failure else []
        bad_input = None
        for (key, _), results in self.results.items():
            if results.unchecked_limits and not results.failures():
                problems.append(f"{results.title}: a limit was not checked, so this run fails.")
                try:
                    self._limits[key].refuse_unrecorded(self.records_of(key))
                except BadInput as error:
                    problems.append(str(bad_input := error))
        problems += [
            f"--require-route: {results.title} is {results.verdict}, so this run fails."
            for key, results in self.counted_results()
            if self._config.route_settings[key.route].require_route and not results.scope_passed
        ]
        has_failures = any(results.failures() for results in self.results.values())
        return problems, None if has_failures else bad_input

    def _close(self, key: CaseKey, kind: Kind) -> None:
        self._closed.add((key, kind))
        case, results = self._cases[key], self.results[key, kind]
        is_last = not any(self.is_open(*each) for each in self.results if each[0] == key)
        if case.route.available:
            records = self.records_of(key)
            results.unchecked_limits = self._limits[key].unchecked(records, kind, is_last)
        self._recorder.close(case, results)
