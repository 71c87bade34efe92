"""A pytest session that uses the harness: its tests' records, its verdicts and its exit status."""

import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NoReturn

import pytest

from ..errors import BadInput, ExitStatus, HarnessError, Unverified
from ..results.history import writing as history
from ..results.record import Kind
from ..results.verdict import Tally, Verdict, worst
from ..routes.resolve import resolve_named
from ..routes.route import CRITERIA
from ..routes.table import Config
from ..tasks.text.case import Trial
from . import terminal
from .benchmarks import Benchmarks
from .collection import UNCOLLECTED
from .items import kind_of, markers_of, name_of, params_of, route_of, uses
from .notes import Notes, note_phase
from .recorder import Recorder
from .selection import Selection

_NO_XDIST = (
    "edge-harness refuses -n: tests that share a device at once would spoil each other's "
    "timings and memory. Run them without it."
)


class Run:
    def __init__(self, config: Config, from_command: Kind | None = None) -> None:
        """`from_command` is what a command asked for, where pytest was not started by hand."""
        self.config, self.from_command = config, from_command
        self.benchmarks = Benchmarks(self.abort)
        self.recorder = Recorder()
        self.notes: dict[pytest.Item, Notes] = defaultdict(Notes)
        self.tallies: dict[tuple[str, Kind], Tally] = {}
        self.error: HarnessError | None = None
        """The bad input that ended the run, if some did."""
        self.was_interrupted = False
        self._trials: dict[str, Trial] = {}
        self._open: set[tuple[str, Kind]] = set()
        self._selection = Selection(config, self.abort)
        self._leave_route: Callable[[], None] = lambda: None

    def trial(self, route: str) -> Trial:
        if route not in self._trials:
            self._trials[route] = Trial(resolve_named(self.config, route))
        return self._trials[route]

    def abort(self, error: HarnessError) -> NoReturn:
        self.error = error
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)

    def counted_tallies(self) -> list[Tally]:
        """A route that is missing under `all` does not count, unless every one is."""
        tallies = list(self.tallies.values())
        if all(tally.route_is_missing for tally in tallies):
            return tallies
        return [it for it in tallies if not it.route_is_missing or self.config.was_named(it.route)]

    def exit_status(self) -> ExitStatus:
        statuses = [tally.exit_status for tally in self.counted_tallies()]
        return worst([*statuses, *([ExitStatus.REFUSED] if self.recorder.failure else [])])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        self._selection.arrange(config, items)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._selection.note_deselected(items)

    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]", request: Any) -> None:
        if fixturedef.argname == "edge_route":
            self._leave_route = partial(fixturedef.finish, request)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """pytest would end a route's fixtures in the next route's setup, and blame that one."""
        try:
            return (yield)
        finally:
            if route_of(item) and nextitem and route_of(nextitem) != route_of(item):
                self._leave_route()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        options = session.config.option
        if options.collectonly or options.setuponly or hasattr(session.config, "workerinput"):
            return (yield)
        self._open_tallies(session)
        logger, progress = (
            logging.getLogger("edge_harness"),
            terminal.ProgressHandler(session.config),
        )
        logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
        logger.addHandler(progress)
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
        if route_of(item) and hasattr(item.config, "workerinput"):
            pytest.fail(_NO_XDIST, pytrace=False)
        if (name := route_of(item)) and kind_of(item) == "criterion":
            route = self.trial(name).route
            if route.available and name_of(item) in set(CRITERIA).difference(route.spec.criteria):
                pytest.skip("not applicable")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        key = (route_of(item) or "", kind_of(item))
        if key not in self._open:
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

    def _open_tallies(self, session: pytest.Session) -> None:
        items = [item for item in session.items if route_of(item)]
        routes = {name: self.config.route_settings[name] for name in self.config.selected_routes()}
        kinds = dict.fromkeys(map(kind_of, items))
        if self.from_command or any(settings.require_route for settings in routes.values()):
            kinds = kinds or {self.from_command or "criterion": None}
        if kinds and session.config.pluginmanager.has_plugin("dsession"):
            self.abort(BadInput(_NO_XDIST))
        if kinds and not __debug__ and session.config.getoption("assertmode") == "plain":
            self.abort(BadInput("Under python -O, --assert=plain drops every check. Use neither."))
        for route, settings in routes.items():
            for kind in kinds:
                try:
                    history.check_writable(settings.history)
                    self.trial(route)
                except BadInput as error:
                    self.abort(error)
                names = [
                    name_of(it) for it in items if (route_of(it), kind_of(it)) == (route, kind)
                ]
                tally = Tally(
                    route, kind, pending=names, criteria=self.config.routes[route].criteria
                )
                tally.left_out += session.config.stash.get(UNCOLLECTED, [])
                if kind == "criterion":
                    tally.scope = settings.only
                    tally.left_out += self._selection.dropped_criteria(route)
                self.tallies[route, kind] = tally
        self._open = set(self.tallies)

    def _record(self, item: pytest.Item, key: tuple[str, Kind]) -> None:
        notes, tally = self.notes.pop(item), self.tallies[key]
        record = self.recorder.write(
            self.trial(tally.route),
            {**params_of(item), **self._selection.distinction(item), **notes.params},
            uses_model=uses(item, "edge_trial"),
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
        tally.route_is_missing = not self.trial(tally.route).route.available
        if not tally.pending:
            self._close(key)

    def _close(self, key: tuple[str, Kind]) -> None:
        self._open.remove(key)
        self.recorder.close(self.trial(key[0]), self.tallies[key])

    def _finish(self, session: pytest.Session) -> None:
        passing = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if session.exitstatus in (*passing, pytest.ExitCode.TESTS_FAILED):
            for key in [key for key in self.tallies if key in self._open]:
                self._close(key)
        complaints = [str(self.recorder.failure)] if self.recorder.failure else []
        complaints += [
            f"--require-route: {tally.route} is {tally.verdict}, so this run fails."
            for tally in self.counted_tallies()
            if self.config.route_settings[tally.route].require_route and not tally.proves_its_scope
        ]
        failed = any(tally.verdict is Verdict.FAIL for tally in self.tallies.values())
        if (complaints or failed) and session.exitstatus in passing:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            self._show(reporter, complaints)

    def _show(self, reporter: pytest.TerminalReporter, complaints: list[str]) -> None:
        for tally in self.tallies.values():
            terminal.show_table(reporter, self.trial(tally.route), tally)
        if not self.from_command:
            terminal.show_spellings(reporter, self.recorder.records)
        reporter.write_line("")
        for complaint in complaints:
            reporter.write_line(complaint, red=True)
        for tally in self.tallies.values():
            terminal.show_verdict(reporter, self.trial(tally.route), tally)
