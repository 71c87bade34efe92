"""A pytest session that uses the harness: its tests' records, its verdicts and its exit status."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import PureWindowsPath
from typing import Any, NoReturn

import pytest

from ..config.settings import CRITERIA
from ..errors import BadInput, ExitStatus, HarnessError, Unverified
from ..results.history import writing as history
from ..results.record import NOT_APPLICABLE, Kind
from ..results.verdict import Tally, Verdict, worst
from ..routes.resolve import resolve
from ..routes.table import Config
from ..tasks.task import Case, case_on
from . import terminal
from .collection import UNCOLLECTED
from .measuring.benchmarks import Benchmarks
from .recording.items import CaseKey, case_of, kind_of, markers_of, name_of, params_of, uses
from .recording.notes import Notes, note_phase
from .recording.recorder import Recorder
from .recording.selection import Selection

_NO_XDIST = (
    "edge-harness refuses -n: tests that share a device at once would spoil each other's "
    "timings and memory. Run them without it."
)


class PytestRun:
    def __init__(self, config: Config, from_command: Kind | None = None) -> None:
        """`from_command` is what a command asked for, where pytest was not started by hand."""
        self.config, self.from_command = config, from_command
        self.benchmarks = Benchmarks(self.abort)
        self.recorder = Recorder()
        self.notes: dict[pytest.Item, Notes] = defaultdict(Notes)
        self.tallies: dict[tuple[CaseKey, Kind], Tally] = {}
        self.error: HarnessError | None = None
        """The bad input that ended the run, if some did."""
        self.was_interrupted = False
        self.cases: dict[CaseKey, Case] = {}
        self._open: set[tuple[CaseKey, Kind]] = set()
        self._selection = Selection(config, self.case, self.abort)
        self._leave_case: Callable[[], None] = lambda: None

    @cached_property
    def case_keys(self) -> list[CaseKey]:
        """The cases, in the order in which they run."""
        return [key for route in self.config.selected_routes() for key in self._keys_of(route)]

    def case(self, key: CaseKey) -> Case:
        """Return the case. Its route is resolved on first use."""
        if key not in self.cases:
            settings = replace(self.config.route_settings[key.route], model=key.model)
            try:
                self.cases[key] = case_on(resolve(self.config.routes[key.route], settings))
            except BadInput as error:
                self.abort(error)
        return self.cases[key]

    def abort(self, error: HarnessError) -> NoReturn:
        self.error = error
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)

    def counted_tallies(self) -> list[tuple[CaseKey, Tally]]:
        """A route that is missing under `all` does not count, unless every one is."""
        none_ran = all(tally.route_is_missing for tally in self.tallies.values())
        return [
            (key, tally)
            for (key, _), tally in self.tallies.items()
            if none_ran or not tally.route_is_missing or self.config.was_named(key.route)
        ]

    def exit_status(self) -> ExitStatus:
        statuses = [tally.exit_status for _, tally in self.counted_tallies()]
        return worst([*statuses, *([ExitStatus.REFUSED] if self.recorder.failure else [])])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        self._selection.arrange(config, items, self.case_keys)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._selection.note_deselected(items)

    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]", request: Any) -> None:
        if fixturedef.argname == "edge_route":
            self._leave_case = partial(fixturedef.finish, request)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """pytest would end a case's fixtures in the next case's setup, and blame that one."""
        try:
            return (yield)
        finally:
            if case_of(item) and nextitem and case_of(nextitem) != case_of(item):
                self._leave_case()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        options = session.config.option
        if options.collectonly or options.setuponly or hasattr(session.config, "workerinput"):
            return (yield)
        self._open_tallies(session)
        logger = logging.getLogger("edge_harness")
        logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
        logger.addHandler(progress := terminal.ProgressHandler(session.config))
        try:
            return (yield)
        finally:
            logger.removeHandler(progress)
            self.benchmarks.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with self.benchmarks.gated(item, self.notes):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if case_of(item) and hasattr(item.config, "workerinput"):
            pytest.fail(_NO_XDIST, pytrace=False)
        if (key := case_of(item)) and kind_of(item) == "criterion":
            case = self.case(key)
            if case.route.available and name_of(item) in set(CRITERIA).difference(case.criteria):
                self.notes[item](skip_code=NOT_APPLICABLE)
                pytest.skip("not applicable")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (key := case_of(item)) or (key, kind_of(item)) not in self._open:
            return report
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, Unverified):
            error = Unverified(f"unverified: {error}")
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, str(error))
        elif isinstance(error, HarnessError) and report.failed:
            report.longrepr = str(error)
        note_phase(self.notes[item], report, error)
        if call.when == "teardown":
            self._record(item, key)
        return report

    def pytest_keyboard_interrupt(self) -> None:
        self.was_interrupted = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Outermost, so that the verdicts come after pytest's own last line."""
        try:
            return (yield)
        finally:
            if self.tallies and not self.error:
                self._finish(session)

    def _keys_of(self, route: str) -> list[CaseKey]:
        models = self.config.models[route]
        if len(models) == 1:
            return [CaseKey(route, models[0], route)]
        names = [re.sub(r"[^A-Za-z0-9_.-]", "_", PureWindowsPath(model).name) for model in models]
        if len(set(names)) < len(names):
            names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
        keys = [CaseKey(route, it, f"{route}-{names[at]}") for at, it in enumerate(models)]
        # Beside other routes, a server may answer each of these names with the one model it has.
        return list({self.case(key).route.settings.model: key for key in keys}.values())

    def _open_tallies(self, session: pytest.Session) -> None:
        items = [item for item in session.items if case_of(item)]
        routes = {name: self.config.route_settings[name] for name in self.config.selected_routes()}
        kinds = dict.fromkeys(map(kind_of, items))
        if self.from_command or any(settings.require_route for settings in routes.values()):
            kinds = kinds or {self.from_command or "criterion": None}
        if kinds and session.config.pluginmanager.has_plugin("dsession"):
            self.abort(BadInput(_NO_XDIST))
        if kinds and not __debug__ and session.config.getoption("assertmode") == "plain":
            self.abort(BadInput("Under python -O, --assert=plain drops every check. Use neither."))
        for key, kind in product(self.case_keys, kinds):
            try:
                history.check_writable(routes[key.route].history)
            except BadInput as error:
                self.abort(error)
            route = self.case(key).route
            has_several = key.test_id != key.route
            title = f"{key.route}, {route.settings.model}" if has_several else key.route
            names = [name_of(it) for it in items if (case_of(it), kind_of(it)) == (key, kind)]
            tally = Tally(title, kind, pending=names, criteria=self.case(key).criteria)
            tally.left_out += session.config.stash.get(UNCOLLECTED, [])
            if kind == "criterion":
                tally.scope = route.settings.only
                tally.left_out += self._selection.dropped_criteria(key)
            self.tallies[key, kind] = tally
        self._open = set(self.tallies)

    def _record(self, item: pytest.Item, key: CaseKey) -> None:
        notes, tally = self.notes.pop(item), self.tallies[key, kind_of(item)]
        case = self.case(key)
        model = case.route.settings.model
        if notes.graph:
            notes(case_model=model)
        record = self.recorder.write(
            case,
            {**params_of(item), **self._selection.distinction(item), **notes.params},
            uses_model=uses(item, "edge_trial"),
            model=notes.graph if notes.graph and not uses(item, "edge_engine") else model,
            kind=tally.kind,
            name=name_of(item),
            outcome=notes.outcome or "skipped",
            reason=notes.reason,
            markers=markers_of(item),
            metrics=notes.metrics,
            window=notes.window,
            evidence=notes.evidence,
        )
        tally.records.append(record)
        tally.pending.remove(name_of(item))
        tally.route_is_missing = not case.route.available
        if not tally.pending:
            self._close(key, tally.kind)

    def _close(self, key: CaseKey, kind: Kind) -> None:
        self._open.remove((key, kind))
        self.recorder.close(self.case(key), self.tallies[key, kind])

    def _finish(self, session: pytest.Session) -> None:
        passing = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if session.exitstatus in (*passing, pytest.ExitCode.TESTS_FAILED):
            for key in [key for key in self.tallies if key in self._open]:
                self._close(*key)
        complaints = [str(self.recorder.failure)] if self.recorder.failure else []
        complaints += [
            f"--require-route: {tally.title} is {tally.verdict}, so this run fails."
            for key, tally in self.counted_tallies()
            if self.config.route_settings[key.route].require_route and not tally.proves_its_scope
        ]
        failed = any(tally.verdict is Verdict.FAIL for tally in self.tallies.values())
        if (complaints or failed) and session.exitstatus in passing:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            self._show(reporter, complaints)

    def _show(self, reporter: pytest.TerminalReporter, complaints: list[str]) -> None:
        for (key, _), tally in self.tallies.items():
            terminal.show_table(reporter, self.case(key), tally)
        if not self.from_command:
            terminal.show_spellings(reporter, self.recorder.records)
        reporter.write_line("")
        for complaint in complaints:
            reporter.write_line(complaint, red=True)
        for (key, _), tally in self.tallies.items():
            terminal.show_verdict(reporter, self.case(key), tally)
