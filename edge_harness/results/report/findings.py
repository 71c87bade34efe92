"""Read the limits, soaks, changed samples and A/B tests that the report shows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from ...config.values import format_size
from ..ab import AbResult, ab_result_of
from ..compare.comparison import MetricComparison
from ..compare.runs import RecordedResult
from ..history.reading import Entry
from ..wording import describe_test, describe_workload, number, one_line
from .fleet import CurrentCase

T = TypeVar("T")

_MAX_POINTS = 200
_MAX_SAMPLES = 10
_MAX_ITEMS = 30
_TIMELINE = {
    "tok_s": ("Speed", "tok/s"),
    "temperature_c": ("Temperature", "°C"),
    "clock_mhz": ("Clock", "MHz"),
    "power_w": ("Power", "W"),
}


class _LimitEvidence(msgspec.Struct):
    limit: str
    value: float | None = None
    ok: bool | None = None


class _Limits(msgspec.Struct):
    limits: list[_LimitEvidence]
    summary: Any = None


class _SoakEvidence(msgspec.Struct):
    timeline: list[dict[str, float | None]] = []
    sustained_ratio: float | None = None
    warning: str | None = None
    summary: str | None = None


class _ChangedSample(msgspec.Struct):
    name: str
    score: float
    reference_score: float
    label: str | int | None = None
    answer: str | None = None
    reference: str | None = None


class _AccuracyEvidence(msgspec.Struct):
    samples: int
    changed_count: int
    changed: list[_ChangedSample]
    summary: str | None = None


@dataclass(frozen=True)
class LimitResult:
    case: CurrentCase
    test: str
    limit: str
    value: str
    state: str
    """`failed`, `unverified` or `passed`."""


@dataclass(frozen=True)
class SoakResult:
    case: CurrentCase
    params: dict[str, Any]
    workload: str
    ratio: float | None
    warning: str | None
    summary: str
    charts: list[dict[str, Any]]
    """For each condition that was read: its title, its unit, and its values at their times."""
    unread: list[str]


@dataclass(frozen=True)
class ChangedSamples:
    case: CurrentCase
    state: str
    summary: str
    count: int
    total: int
    columns: list[str]
    worst: list[tuple[str, list[str]]]
    """Each sample's name and its cells."""


@dataclass(frozen=True)
class AbTest:
    host: str
    ts: datetime
    result: AbResult
    comparisons: list[MetricComparison]
    problem: str | None
    """Why the test broke off, if it did."""

    @property
    def agreement(self) -> str:
        words = {True: "agree", False: "differ", None: "not compared"}
        return f"outputs {words[self.result.outputs.agree]}"


def limits_of(cases: Iterable[CurrentCase]) -> list[LimitResult]:
    """Return the limits of each case's latest run: the broken ones, then the unverified ones."""
    found = []
    for case in cases:
        run = case.run
        for series, result in [*run.results.items(), *([run.closing] if run.closing else ())]:
            is_test = series in run.results
            test = describe_test(series.name, series.workload) if is_test else "no test measured it"
            evidence = read_evidence(result, _Limits) or _Limits([])
            if series.name == "capacity" and evidence.summary:  # Its concurrency is only a ceiling.
                test = f"capacity: {_first_line(evidence.summary)}"
            for each in evidence.limits:
                state = {True: "passed", False: "failed", None: "unverified"}[each.ok]
                found.append(LimitResult(case, test, each.limit, _limit_value(each), state))
    return sorted(found, key=lambda each: (each.state == "passed", each.state))


def soaks_of(cases: Iterable[CurrentCase]) -> Iterator[SoakResult]:
    for case in cases:
        for series, result in case.results.items():
            if series.name != "soak" or not (soak := read_evidence(result, _SoakEvidence)):
                continue
            if not (soak.timeline or soak.sustained_ratio):
                continue
            points = [it for it in soak.timeline[:_MAX_POINTS] if it.get("time_s") is not None]
            times = [point["time_s"] for point in points]
            charts: list[dict[str, Any]] = []
            unread = []
            for key, (title, unit) in _TIMELINE.items():
                values = [point.get(key) for point in points]
                if any(value is not None for value in values):
                    charts.append({"title": title, "unit": unit, "times": times, "values": values})
                elif points:
                    unread.append(title.lower())
            load, summary = describe_workload(series.workload), _first_line(soak.summary)
            ratio, warning = soak.sustained_ratio, soak.warning
            yield SoakResult(case, series.setup, load, ratio, warning, summary, charts, unread)


def changed_samples_of(cases: Iterable[CurrentCase]) -> Iterator[ChangedSamples]:
    for case in cases:
        result = case.newest("accuracy")
        if result and (seen := read_evidence(result, _AccuracyEvidence)) and seen.changed:
            worst = {it.name: _cells(it) for it in seen.changed[:_MAX_SAMPLES]}
            columns = [
                key for key in _cells(seen.changed[0]) if any(it[key] for it in worst.values())
            ]
            rows = [(name, [cells[key] for key in columns]) for name, cells in worst.items()]
            counts = seen.changed_count, seen.samples
            yield ChangedSamples(
                case, result.outcome, _first_line(seen.summary), *counts, columns, rows
            )


def ab_tests_of(entries: Iterable[Entry]) -> Iterator[AbTest]:
    """Yield the A/B tests, newest first."""
    for entry in sorted(entries, key=lambda entry: entry.ts)[::-1]:
        if not (result := ab_result_of(entry)):
            continue
        comparisons = [
            MetricComparison(
                host=entry.host,
                route=entry.route,
                model=result.b.model,
                name=entry.name,
                new_run=entry.run_id,
                params=it.params,
                metric=it.metric,
                verdict=it.verdict,
                ratio=it.ratio,
                interval=it.interval,
                base=it.a,
                new="not measured" if it.b is None else it.b,
                unit=None if it.b is None else it.unit,
            )
            for it in result.comparisons[:_MAX_ITEMS]
        ]
        broke_off = entry.outcome in ("failed", "error") and result.verdict != "regressed"
        yield AbTest(entry.host, entry.ts, result, comparisons, entry.reason if broke_off else None)


def read_evidence(result: RecordedResult, shape: type[T]) -> T | None:
    """Return the evidence in this shape, or None. A user's test may use the same keys."""
    try:
        return msgspec.json.decode(result.evidence or b"null", type=shape)
    except (ValueError, RecursionError):
        return None


def _cells(sample: _ChangedSample) -> dict[str, str]:
    return {
        "Label": "" if sample.label is None else str(sample.label),
        "The reference's answer": sample.reference or "",
        "This model's answer": sample.answer or "",
        "Score": f"{sample.reference_score:.4g} → {sample.score:.4g}",
    }


def _limit_value(check: _LimitEvidence) -> str:
    if check.value is None:
        return "not measured"
    if "_bytes" in check.limit and 1024 <= check.value < 1e30:
        return format_size(check.value)
    return f"{check.value:.4g}" if abs(check.value) < 1000 else number(check.value)


def _first_line(text: object) -> str:
    return one_line(str(text or "").partition("\n")[0])
