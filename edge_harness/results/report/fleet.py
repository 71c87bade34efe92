"""Find the latest results of each host and case, and build the report's acceptance table."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from msgspec.structs import replace

from ...config.settings import CRITERIA
from ..compare.comparison import MetricComparison
from ..compare.runs import CaseRun, RecordedResult, Series
from ..history.reading import as_object
from ..record import NOT_APPLICABLE, Kind
from ..wording import describe_test

OWN_TESTS = "own tests"
"""The column for all tests other than the built-in criteria."""

_RELEASED_NOT_APPLICABLE = "not applicable"
"""The reason that version 0.1.0 recorded in place of a code. Never change it."""
_RECENT_RUNS = 12
_SUPERSEDED_AFTER = timedelta(days=7)
_VERDICTS = {"passed": "PASS", "failed": "FAIL", "error": "FAIL", "skipped": "INCOMPLETE"}
_RANKS = {"error": 0, "failed": 1, "skipped": 2, "passed": 3, "n/a": 4}


@dataclass(frozen=True)
class Check:
    name: str
    state: str
    """The test's outcome, or `n/a` if the criterion does not apply to the route."""
    reason: str | None
    evidence: dict[str, Any]
    regressed: bool


@dataclass
class Row:
    host: str
    route: str
    verdict: str
    """The verdict in the `run` record, or else INTERRUPTED or MISSING."""
    model: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    emulated: bool = False
    run_id: str | None = None
    ts: datetime | None = None
    only: list[str] = field(default_factory=list)
    recent: list[tuple[str, datetime]] = field(default_factory=list)
    cells: dict[str, list[Check]] = field(default_factory=dict)
    """The checks in each column, worst first."""

    def absence(self, column: str) -> str:
        """Return the text to show in an empty column."""
        if column == OWN_TESTS or self.verdict == "MISSING":
            return "none"
        if column == "accuracy" and self.verdict != "INTERRUPTED" and not self.only:
            return "n/a"  # It is recorded only for a task that takes --data, when that is given.
        return "not reached" if self.verdict == "INTERRUPTED" else "not selected"

    def evidence(self, criterion: str) -> dict[str, Any]:
        return self.cells[criterion][0].evidence if criterion in self.cells else {}


@dataclass(frozen=True)
class BenchmarkProblem:
    """A route and model whose latest benchmarks did not pass."""

    host: str
    route: str
    model: str
    params: dict[str, Any]
    verdict: str
    reason: str


@dataclass(frozen=True)
class CurrentCase:
    """The latest acceptance, or the latest benchmarks, of one model and setup."""

    host: str
    route: str
    model: str
    params: dict[str, Any]
    verdict: str
    run: CaseRun
    results: dict[Series, RecordedResult]
    """The newest result of each test, oldest first. The latest run may have left some tests out."""

    def newest(self, name: str) -> RecordedResult | None:
        return next((it for key, it in reversed(self.results.items()) if key.name == name), None)


def current_cases(
    runs: Sequence[CaseRun], sent: Collection[CaseRun], kind: Kind
) -> list[CurrentCase]:
    cases = []
    for (host, route), of_route in sorted(_by_route(runs, sent, kind).items()):
        for setup in _current_setups(of_route):
            if (last := setup[-1]) not in sent:
                continue
            results: dict[Series, RecordedResult] = {}
            for run in (it for it in setup if it in sent and _is_current(it, last)):
                for series, result in _tests(run).items():
                    results.pop(series, None)
                    results[series] = result
            series = _series_of(last)
            case = CurrentCase(
                host, route, series.model, series.setup, _verdict(last), last, results
            )
            cases.append(case)
    return cases


def setup_key(model: str, params: dict[str, Any]) -> str:
    """Return what tells two cases of a route apart. The threads, for example, do not."""
    return repr([model, *map(params.get, ("dtype", "variant", "device", "kv_dtype", "gpu_layers"))])


def evidence_of(result: RecordedResult) -> dict[str, Any]:
    return {} if result.evidence is None else as_object(result.evidence)


def benchmark_problems(
    runs: Sequence[CaseRun], sent: Collection[CaseRun]
) -> list[BenchmarkProblem]:
    """Return the latest benchmark runs that did not pass, failures first."""
    received, found = {(run.host, run.route) for run in sent}, []
    for (host, route), of_route in _by_route(runs, sent, "benchmark").items():
        if (host, route) in received and of_route[-1] not in sent:
            reason = "No benchmarks arrived."
            found.append(BenchmarkProblem(host, route, "", {}, "NOT SENT", reason))
        for *_, run in _current_setups(of_route):
            if run in sent and (verdict := _verdict(run)) != "PASS":
                results = sorted(_tests(run).values(), key=lambda it: _RANKS[it.outcome])
                results += run.closing[1:] if run.closing else ()
                reason, it = next((it.reason for it in results if it.reason), ""), _series_of(run)
                found.append(BenchmarkProblem(host, route, it.model, it.setup, verdict, reason))
    return sorted(found, key=lambda each: (each.verdict != "FAIL", each.host, each.route))


def rows_of(
    runs: Sequence[CaseRun],
    sent: Collection[CaseRun],
    comparisons: Iterable[MetricComparison],
    missing: Sequence[tuple[str, str]],
) -> list[Row]:
    """Return a row for each current setup in `sent`. Other runs appear only as recent verdicts."""
    broken = (it for it in comparisons if (it.verdict, it.metric) == ("regressed", "outcome"))
    regressed = {(it.new_run, it.host, it.route, it.model, it.name) for it in broken}
    rows = [Row(host, route, "MISSING") for host, route in missing]
    for (host, route), of_route in _by_route(runs, sent, "criterion").items():
        if (host, route) not in missing and (host, "all") not in missing:
            rows += [_row(it, regressed) for it in _current_setups(of_route) if it[-1] in sent]
    return sorted(rows, key=lambda row: (row.host, row.route, row.model, repr(row.params)))


def _by_route(
    runs: Sequence[CaseRun], sent: Collection[CaseRun], kind: Kind
) -> dict[tuple[str, str], list[CaseRun]]:
    """Group runs by host and route. Runs in `sent` go last, even if a host's clock is wrong."""
    routes: dict[tuple[str, str], list[CaseRun]] = defaultdict(list)
    for run in sorted(runs, key=sent.__contains__):
        if run.kind == kind:
            routes[run.host, run.route].append(run)
    return routes


def _current_setups(runs: list[CaseRun]) -> list[list[CaseRun]]:
    """Group a route's runs by model and setup, and drop the setups that are out of date."""
    setups: dict[str, list[CaseRun]] = defaultdict(list)
    key_of = cache(lambda series: setup_key(series.model, series.setup))
    for run in runs:
        setups[key_of(_series_of(run))].append(run)
    last = runs[-1]
    if _verdict(last) == "NOT RUN":  # The route is now unavailable, so earlier passes do not count.
        return [each for each in setups.values() if each[-1].run_id == last.run_id]
    return [each for each in setups.values() if _is_current(each[-1], last)]


def _is_current(run: CaseRun, last: CaseRun) -> bool:
    has_unknown_age = run.has_wrong_clock and _verdict(run) != "PASS"
    return has_unknown_age or last.sort_time - run.sort_time <= _SUPERSEDED_AFTER


def _row(runs: list[CaseRun], regressed: set[tuple[str, str, str, str, str]]) -> Row:
    run = runs[-1]
    series, verdict = _series_of(run), _verdict(run)
    closing = evidence_of(run.closing[1]) if run.closing else {}
    only = closing.get("only")
    row = Row(
        *(run.host, run.route, verdict, series.model, series.setup),
        emulated=bool(closing.get("emulated") or series.setup.get("emulated")),
        run_id=run.run_id,
        ts=run.ts,
        only=list(map(str, only)) if isinstance(only, list) else [],
        recent=[(_verdict(each), each.ts) for each in runs[-_RECENT_RUNS:]],
    )
    for series, result in _tests(run).items():
        evidence = evidence_of(result)
        exempt = evidence.get("skip_code") == NOT_APPLICABLE
        does_not_apply = verdict == "PASS" or exempt or result.reason == _RELEASED_NOT_APPLICABLE
        check = Check(
            name=describe_test(series.name, series.workload),
            state="n/a" if result.outcome == "skipped" and does_not_apply else result.outcome,
            reason=result.reason,
            evidence=evidence,
            regressed=(run.run_id, run.host, run.route, series.model, series.name) in regressed,
        )
        column = series.name if series.name in CRITERIA else OWN_TESTS
        row.cells.setdefault(column, []).append(check)
    for checks in row.cells.values():
        checks.sort(key=lambda check: _RANKS[check.state])
    return row


def _series_of(run: CaseRun) -> Series:
    return run.closing[0] if run.closing else replace([*_tests(run)][-1], model=run.model)


def _tests(run: CaseRun) -> dict[Series, RecordedResult]:
    return run.results | run.repeats


def _verdict(run: CaseRun) -> str:
    if not run.closing:
        return "INTERRUPTED"
    result = run.closing[1]
    stated = evidence_of(result).get("verdict")
    return stated if stated in (*_VERDICTS.values(), "NOT RUN") else _VERDICTS[result.outcome]
