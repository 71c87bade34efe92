"""Track a pytest session that uses the harness: records, verdicts and the exit status."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import PureWindowsPath
from typing import Any, NoReturn

import pytest

from ..config.interrupts import stop_signals_as_ctrl_c
from ..config.settings import CRITERIA
from ..errors import BadInput, ExitStatus, HarnessError, Unverified
from ..results.history import writing as history
from ..results.record import NOT_APPLICABLE, Kind, Record
from ..results.verdict import CaseResults, Verdict, worst
from ..routes.resolve import resolve
from ..routes.table import Config
from ..tables import as_line
from ..tasks.task import Case, case_on
from . import terminal
from .collection import UNCOLLECTED, RunAborted
from .measuring.benchmarks import Benchmarks
from .measuring.limits import CaseLimits, enforcing_limits
from .model_table import CaseRow, model_table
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
from .recording.notes import Notes, record_phase
from .recording.recorder import Recorder, secrets_of
from .recording.selection import Selection

_NO_XDIST = (
    "edge-harness refuses -n: parallel tests on one device would disturb each other's "
    "timing and memory measurements. Run pytest without -n."
)


class PytestRun:
    """The pytest plugin that is registered once a session uses the harness."""

    def __init__(self, config: Config, from_command: Kind | None = None) -> None:
        """Create the run. `from_command` is the kind of suite that the CLI runs, or None."""
        self.config, self.from_command = config, from_command
        self.benchmarks = Benchmarks(self.abort)
        self.recorder = Recorder()
        self.notes: dict[pytest.Item, Notes] = defaultdict(Notes)
        self.case_results: dict[tuple[CaseKey, Kind], CaseResults] = {}
        self.error: HarnessError | None = None
        """The error that aborted the run, if any."""
        self.was_interrupted = False
        self.cases: dict[CaseKey, Case] = {}
        self._limits: dict[CaseKey, CaseLimits] = {}
        self._open: set[tuple[CaseKey, Kind]] = set()
        self._recorded: set[pytest.Item] = set()
        self._selection = Selection(config, self.case, self.abort)
        self._finish_case_fixtures: Callable[[], None] = lambda: None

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
        raise RunAborted(error)

    def check_settings(self, case: Case) -> None:
        """Raise BadInput if the case's settings are wrong. Abort the run if no case can run."""
        if error := _settings_error(case):
            others = (it for it in self.cases.values() if it is not case and it.route.available)
            has_run = any(record.outcome != "skipped" for record in self.recorder.records)
            if not has_run and all(map(_settings_error, others)):
                self.abort(error)
            raise error

    def counted_results(self) -> list[tuple[CaseKey, CaseResults]]:
        """Return the results that decide the exit status.

        With `--route all`, unavailable routes are ignored, unless every route is unavailable.
        """
        none_ran = all(results.route_is_missing for results in self.case_results.values())
        return [
            (key, results)
            for (key, _), results in self.case_results.items()
            if none_ran or not results.route_is_missing or self.config.was_named(key.route)
        ]

    def exit_status(self) -> ExitStatus:
        statuses = [results.exit_status for _, results in self.counted_results()]
        return worst([*statuses, *([ExitStatus.REFUSED] if self.recorder.failure else [])])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        self._selection.arrange(config, items, self.case_keys)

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
        logger = logging.getLogger("edge_harness")
        logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
        logger.addHandler(progress := terminal.ProgressHandler(session.config))
        self.config.warn_of_ignored(*(self._ignored_by(*each) for each in self.case_results))
        try:
            return (yield)
        finally:
            logger.removeHandler(progress)
            self.benchmarks.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        key = case_of(item)
        limits = key and enforcing_limits(self.case(key), name_of(item), self.notes[item])
        with limits or nullcontext(), self.benchmarks.gated(item, self.notes):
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
        record_phase(self.notes[item], report, error)
        terminal.escape_report(report, secrets_of(self.case(key)))
        if call.when == "teardown":
            self._record(item, key)
        return report

    def pytest_keyboard_interrupt(self) -> None:
        self.was_interrupted = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Finish the run. This hook ends last, so the verdicts follow pytest's own summary."""
        try:
            return (yield)
        finally:
            if self.case_results and not self.error:
                self._finish(session)

    def _keys_of(self, route: str) -> list[CaseKey]:
        models = self.config.models_on(route)
        if len(models) == 1:
            return [CaseKey(route, models[0], route)]
        names = [re.sub(r"[^A-Za-z0-9_.-]", "_", PureWindowsPath(model).name) for model in models]
        if len(set(names)) < len(names):
            names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
        keys = [CaseKey(route, it, f"{route}-{names[at]}") for at, it in enumerate(models)]
        # A server may resolve several model names to its only model. Keep one case for them.
        return list({self.case(key).route.settings.model: key for key in keys}.values())

    def _start_cases(self, session: pytest.Session) -> None:
        items = [item for item in session.items if case_of(item)]
        routes = {name: self.config.route_settings[name] for name in self.config.selected_routes()}
        kinds = dict.fromkeys(map(kind_of, items))
        if self.from_command or any(settings.require_route for settings in routes.values()):
            kinds = kinds or {self.from_command or "criterion": None}
        if kinds and session.config.pluginmanager.has_plugin("dsession"):
            self.abort(BadInput(_NO_XDIST))
        if kinds and not __debug__ and session.config.getoption("assertmode") == "plain":
            self.abort(BadInput("Under python -O, --assert=plain disables all checks. Remove -O."))
        for key, kind in product(self.case_keys, kinds):
            has_own = not all(is_built_in(item) for item in items if case_of(item) == key)
            self._limits[key] = CaseLimits(
                self.case(key), "limit" not in self.config.given, has_own
            )
            try:
                history.check_writable(routes[key.route].history)
                self._limits[key].refuse_unknown()
            except BadInput as error:
                self.abort(error)
            route = self.case(key).route
            has_several = key.test_id != key.route
            title = f"{key.route}, {route.settings.model}" if has_several else key.route
            names = [name_of(it) for it in items if (case_of(it), kind_of(it)) == (key, kind)]
            results = CaseResults(title, kind, pending=names, criteria=self.case(key).criteria)
            results.left_out += session.config.stash.get(UNCOLLECTED, [])
            if kind == "criterion":
                results.scope = route.settings.only
                results.left_out += self._selection.dropped_criteria(session, key)
            self.case_results[key, kind] = results
        self._open = set(self.case_results)

    def _ignored_by(self, key: CaseKey, kind: Kind) -> dict[str, str]:
        """Return the settings that have no effect on the case, each with the reason."""
        case = self.case(key)
        ignored = dict.fromkeys(case.task.ignored_settings, f"on a {case.task.name} model")
        if kind == "benchmark":
            ignored["only"] = "on benchmarks"
        ignored["hardware"] = 'outside "edge-harness plan"'
        return {**ignored, **self.config.ignored_on(key.route)}

    def _record(self, item: pytest.Item, key: CaseKey) -> None:
        notes, results = self.notes.pop(item), self.case_results[key, kind_of(item)]
        case = self.case(key)
        model = case.route.settings.model
        if notes.graph:
            notes(case_model=model)
        record = self.recorder.write(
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

    def _close(self, key: CaseKey, kind: Kind) -> None:
        self._open.remove((key, kind))
        results, is_last = self.case_results[key, kind], all(it != key for it, _ in self._open)
        if self.case(key).route.available:
            results.unchecked_limits = self._limits[key].unchecked(
                self._records(key), kind, is_last
            )
        self.recorder.close(self.case(key), results)

    def _records(self, key: CaseKey) -> list[Record]:
        of_case = (results for (each, _), results in self.case_results.items() if each == key)
        return [record for results in of_case for record in results.records]

    def _limit_problems(self) -> list[str]:
        """Describe the unchecked limits. An unknown metric in a run that ended is bad input."""
        problems = []
        for (key, _), results in self.case_results.items():
            try:
                if results.unchecked_limits and not results.failures():
                    problems.append(f"{results.title}: a limit was not checked, so this run fails.")
                    self._limits[key].refuse_unrecorded(self._records(key))
            except BadInput as error:
                problems.append(str(error))
                if not any(each.failures() for each in self.case_results.values()):
                    self.error = error
        return problems

    def _finish(self, session: pytest.Session) -> None:
        for item, notes in list(self.notes.items()):
            # An interrupt during a test's teardown must not lose the test's failure.
            key = case_of(item)
            if key and notes.outcome in ("failed", "error") and (key, kind_of(item)) in self._open:
                self._record(item, key)
        passing = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if session.exitstatus in (*passing, pytest.ExitCode.TESTS_FAILED):
            for unfinished in [each for each in self.case_results if each in self._open]:
                self._close(*unfinished)
        problems = [str(self.recorder.failure)] if self.recorder.failure else []
        problems += self._limit_problems()
        problems += [
            f"--require-route: {results.title} is {results.verdict}, so this run fails."
            for key, results in self.counted_results()
            if self.config.route_settings[key.route].require_route and not results.scope_passed
        ]
        failed = any(results.verdict is Verdict.FAIL for results in self.case_results.values())
        if failed and getattr(session.config.option, "reruns", None):
            problems.append("Tests that use the harness are never rerun: one failure is a FAIL.")
        if (problems or failed) and session.exitstatus in passing:
            codes = pytest.ExitCode
            session.exitstatus = codes.USAGE_ERROR if self.error else codes.TESTS_FAILED
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            self._show(reporter, problems)

    def _show(self, reporter: pytest.TerminalReporter, problems: list[str]) -> None:
        for (key, _), results in self.case_results.items():
            terminal.show_table(reporter, self.case(key), results)
        ran = dict.fromkeys(key for key, _ in self.counted_results())
        if table := model_table([CaseRow(self.case(key), self._records(key)) for key in ran]):
            reporter.write(f"\n{table}")
        if not self.from_command:
            terminal.show_pytest_option_names(reporter, self.recorder.records)
        reporter.write_line("")
        for problem in problems:
            reporter.write_line(as_line(problem), red=True)
        for (key, _), results in self.case_results.items():
            terminal.show_verdict(reporter, self.case(key), results)


def _settings_error(case: Case) -> BadInput | None:
    try:
        case.check_settings()
    except BadInput as error:
        return error
    return None
