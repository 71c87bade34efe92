"""The hooks of a pytest session that uses the harness."""

from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from itertools import product, starmap
from typing import Any, NoReturn

import pytest

from ..config.interrupts import stop_signals_as_ctrl_c
from ..config.settings import CRITERIA
from ..errors import BadInput, HarnessError, Unverified
from ..results.record import NOT_APPLICABLE, Kind
from ..results.verdict import Verdict
from ..routes.table import Config
from ..tables import as_line
from ..tasks.pipeline.route import with_pipeline
from . import terminal
from .collection import RunAborted
from .measuring.benchmarks import Benchmarks
from .measuring.limits import enforcing_limits
from .model_table import CaseRow, model_table
from .progress import PytestProgress
from .recording.cases import Cases
from .recording.items import case_of, kind_of, name_of
from .recording.notes import Notes, record_phase
from .recording.recorder import Recorder, secrets_of
from .recording.selection import Selection
from .scoreboard import Scoreboard

_NO_XDIST = (
    "edge-harness refuses -n: parallel tests on one device would disturb each other's "
    "timing and memory measurements. Run pytest without -n."
)


class PytestRun:
    """The pytest plugin that is registered once a session uses the harness."""

    def __init__(self, config: Config, from_command: Kind | None = None) -> None:
        """Create the run. `from_command` is the kind of suite that the CLI runs, or None."""
        config = with_pipeline(config)
        self.config, self.from_command = config, from_command
        self.benchmarks = Benchmarks(self.abort)
        self.recorder = Recorder()
        self.notes: dict[pytest.Item, Notes] = defaultdict(Notes)
        self.error: HarnessError | None = None
        """The error that aborted the run, if any."""
        self.was_interrupted = False
        self.cases = Cases(config, self.abort)
        self._selection = Selection(config, self.cases, self.abort)
        self.scoreboard = Scoreboard(config, self.cases, self._selection, self.recorder)
        self._finish_case_fixtures: Callable[[], None] = lambda: None

    def abort(self, error: HarnessError) -> NoReturn:
        self.error = error
        raise RunAborted(error)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        self._selection.arrange(config, items, self.cases.in_order)

    def pytest_configure(self, config: pytest.Config) -> None:
        handling = ExitStack()
        handling.enter_context(stop_signals_as_ctrl_c())
        config.add_cleanup(handling.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> object:
        """Keep pytest-rerunfailures away from harness tests, so that no rerun hides a failure."""
        if not (case_of(item) and hasattr(item.config.option, "reruns")):
            return None
        runner: Any = item.config.pluginmanager.get_plugin("runner")
        return runner.pytest_runtest_protocol(item, nextitem)

    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]", request: Any) -> None:
        if fixturedef.argname == "edge_route":
            self._finish_case_fixtures = partial(fixturedef.finish, request)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """Tear down a case's fixtures after its last test.

        Otherwise pytest does so during the next case's setup, and reports errors against that case.
        """
        try:
            return (yield)
        finally:
            if case_of(item) and nextitem and case_of(nextitem) != case_of(item):
                self._finish_case_fixtures()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        options = session.config.option
        if options.collectonly or options.setuponly or hasattr(session.config, "workerinput"):
            return (yield)
        self._start_cases(session)
        session.config.pluginmanager.register(progress := PytestProgress(session))
        with progress.display.showing(), closing(self.benchmarks):
            self.config.warn_of_ignored(*starmap(self.cases.ignored_by, self.scoreboard.results))
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        key = case_of(item)
        limits = key and enforcing_limits(self.cases[key], name_of(item), self.notes[item])
        with limits or nullcontext(), self.benchmarks.gated(item, self.notes):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if case_of(item) and hasattr(item.config, "workerinput"):
            pytest.fail(_NO_XDIST, pytrace=False)
        if (key := case_of(item)) and kind_of(item) == "criterion":
            case = self.cases[key]
            if case.route.available and name_of(item) in set(CRITERIA).difference(case.criteria):
                self.notes[item](skip_code=NOT_APPLICABLE)
                pytest.skip("not applicable")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (key := case_of(item)) or not self.scoreboard.is_open(key, kind_of(item)):
            return report
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, Unverified):
            error = Unverified(f"unverified: {error}")
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, str(error))
        elif isinstance(error, HarnessError) and report.failed:
            report.longrepr = str(error)
        record_phase(self.notes[item], report, error)
        terminal.escape_report(report, secrets_of(self.cases[key]))
        if call.when == "teardown":
            self.scoreboard.record(item, key, self.notes.pop(item))
        return report

    def pytest_keyboard_interrupt(self) -> None:
        self.was_interrupted = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Finish the run. This hook ends last, so the verdicts follow pytest's own summary."""
        try:
            return (yield)
        finally:
            if self.scoreboard.results and not self.error:
                self._finish(session)

    def _start_cases(self, session: pytest.Session) -> None:
        routes = (self.config.route_settings[name] for name in self.config.selected_routes())
        kinds = dict.fromkeys(kind_of(item) for item in session.items if case_of(item))
        if self.from_command or any(settings.require_route for settings in routes):
            kinds = kinds or {self.from_command or "criterion": None}
        if kinds and session.config.pluginmanager.has_plugin("dsession"):
            self.abort(BadInput(_NO_XDIST))
        if kinds and not __debug__ and session.config.getoption("assertmode") == "plain":
            self.abort(BadInput("Under python -O, --assert=plain disables all checks. Remove -O."))
        try:
            for key, kind in product(self.cases.in_order, kinds):
                self.scoreboard.open(session, key, kind)
        except BadInput as error:
            self.abort(error)

    def _finish(self, session: pytest.Session) -> None:
        for item, notes in list(self.notes.items()):
            # An interrupt during a test's teardown must not lose the test's failure.
            key = case_of(item)
            has_failed = notes.outcome in ("failed", "error")
            if key and has_failed and self.scoreboard.is_open(key, kind_of(item)):
                self.scoreboard.record(item, key, self.notes.pop(item))
        passing = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if session.exitstatus in (*passing, pytest.ExitCode.TESTS_FAILED):
            self.scoreboard.close_unfinished()
        problems, self.error = self.scoreboard.problems()
        failed = any(it.verdict is Verdict.FAIL for it in self.scoreboard.results.values())
        if failed and getattr(session.config.option, "reruns", None):
            problems.append("Tests that use the harness are never rerun: one failure is a FAIL.")
        if (problems or failed) and session.exitstatus in passing:
            codes = pytest.ExitCode
            session.exitstatus = codes.USAGE_ERROR if self.error else codes.TESTS_FAILED
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            self._show(reporter, problems)

    def _show(self, reporter: pytest.TerminalReporter, problems: list[str]) -> None:
        for (key, _), results in self.scoreboard.results.items():
            terminal.show_table(reporter, self.cases[key], results)
        ran = dict.fromkeys(key for key, _ in self.scoreboard.counted_results())
        rows = [CaseRow(self.cases[key], self.scoreboard.records_of(key)) for key in ran]
        if table := model_table(rows):
            reporter.write(f"\n{table}")
        if not self.from_command:
            terminal.show_pytest_option_names(reporter, self.recorder.records)
        reporter.write_line("")
        for problem in problems:
            reporter.write_line(as_line(problem), red=True)
        for (key, _), results in self.scoreboard.results.items():
            terminal.show_verdict(reporter, self.cases[key], results)
