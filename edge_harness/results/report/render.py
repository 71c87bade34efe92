"""Render the fleet report as one self-contained HTML page, or as Markdown."""

import base64
import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path, PureWindowsPath

import jinja2
from markupsafe import Markup, escape

from ...config.settings import CRITERIA
from ...config.values import format_size
from ..compare.comparison import MetricComparison, by_severity, wording_of
from ..compare.runs import SETUP_PARAMS, CaseRun, clock_warnings
from ..history.reading import Entry
from ..record import Kind
from ..wording import clipped, counted, number, one_line, precision_of, when
from .candidates import candidates_of
from .evidence import footprint_of, outline, shares_of
from .findings import ab_tests_of, changed_samples_of, limits_of, soaks_of
from .fleet import OWN_TESTS, benchmark_problems, current_cases, rows_of
from .nodes import diagnoses_of, operator_times_of
from .side_by_side import rankings_of
from .timelines import timelines_of
from .trends import Trends, describe_settings, to_script

_PAGE = Path(__file__).with_name("page")
_MAX_ROWS = 200
_MAX_CHANGES = 200
_MAX_PANELS = 20
_MAX_NAME_PARTS = 4
_MAX_DETAIL_BYTES = 2_000_000
_MAX_MARKDOWN_BYTES = 60_000
"""The size limit for Markdown. A pull request comment allows 65,536 characters."""
_MARKDOWN_WAS_CUT = b"\n\nThis report is truncated. See the HTML report for the rest.\n"
_KINDS: tuple[Kind, ...] = ("criterion", "benchmark")
_BAD = ("FAIL", "MISSING")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_LINK = re.compile(r"(?<=:)(?=//)|(?<=@)|(?<=\bwww)(?=\.)|(?<=#)(?=\d)")


class FleetReport:
    """The data that the report's templates show."""

    def __init__(
        self,
        runs: Sequence[CaseRun],
        sent: Sequence[CaseRun],
        comparisons: Sequence[MetricComparison],
        missing: Sequence[tuple[str, str]],
        threshold: float,
        ab_entries: Sequence[Entry],
    ) -> None:
        self.runs, self.threshold = runs, threshold
        self.warnings = clock_warnings(runs)[:_MAX_ROWS]
        self.comparisons = by_severity(
            it for it in comparisons if it.reason_code != "no_earlier_run"
        )
        self.changes = Counter(each.verdict for each in self.comparisons)
        rows = rows_of(runs, set(sent), comparisons, missing)
        problems = benchmark_problems(runs, set(sent))
        self.problems = problems[:_MAX_ROWS]
        self.benchmarks = Counter(each.verdict for each in problems)
        self.verdicts = Counter(row.verdict for row in rows)
        self.emulated_passes = sum(row.emulated and row.verdict == "PASS" for row in rows)
        kept = sorted(rows, key=lambda row: (row.verdict not in _BAD, row.verdict == "PASS"))
        shown = set(map(id, kept[:_MAX_ROWS]))
        self.rows = [row for row in rows if id(row) in shown]
        has_own = any(OWN_TESTS in row.cells for row in self.rows)
        has_accuracy = any("accuracy" in row.cells for row in self.rows)
        criteria = [name for name in CRITERIA if name != "accuracy" or has_accuracy]
        self.columns = [*criteria, *([OWN_TESTS] if has_own else [])]
        self.shares = [share for row in self.rows for share in shares_of(row)][:_MAX_ROWS]
        self.footprints = [each for row in self.rows if (each := footprint_of(row))]
        accepted, timed = (current_cases(runs, set(sent), kind) for kind in _KINDS)
        limits = limits_of([*accepted, *timed])
        self.limits, self.limit_counts = limits[:_MAX_ROWS], Counter(it.state for it in limits)
        self.soaks = sorted(soaks_of(timed), key=lambda soak: not soak.warning)[:_MAX_PANELS]
        self.timelines = list(islice(timelines_of(timed), _MAX_PANELS))
        changed = sorted(changed_samples_of(accepted), key=lambda each: each.state == "passed")
        self.changed_samples = changed[:_MAX_PANELS]
        self.ab_tests = list(islice(ab_tests_of(ab_entries), _MAX_PANELS))
        self.diagnoses = list(islice(diagnoses_of(ab_entries), _MAX_PANELS))
        self.operator_times = list(
            islice(filter(None, map(operator_times_of, self.rows)), _MAX_PANELS)
        )
        sides = [side for test in self.ab_tests for side in (test.result.a, test.result.b)]
        self.names = _short_names(
            {it.model for it in accepted + timed} | {it.model for it in sides}
        )
        self.rankings = rankings_of(candidates_of(accepted, timed), self.short)
        self.subject = _subject([(row.host, row.route) for row in rows])
        recorded: list[CaseRun | Entry] = [*runs, *ab_entries]
        self.hosts = len({each.host for each in recorded} | {host for host, _ in missing})
        self.run_count = len({each.run_id for each in recorded})

    def short(self, model: str) -> str:
        return self.names.get(model) or PureWindowsPath(model).name or model

    @property
    def headline(self) -> str:
        total, regressed = self.verdicts.total(), self.changes["regressed"]
        parts = []
        if total:
            emulated = f" ({self.emulated_passes} emulated)" if self.emulated_passes else ""
            verb = "passes" if total == 1 else "pass"
            tested = counted(total, self.subject)
            parts.append(f"{self.verdicts['PASS']} of {tested} {verb}{emulated}")
        if self.verdicts["MISSING"]:
            parts.append(f"{self.verdicts['MISSING']} missing")
        noun = _subject([(each.host, each.route) for each in self.problems])
        if failed := self.benchmarks["FAIL"]:
            parts.append(f"benchmarks fail on {counted(failed, noun)}")
        if unfinished := self.benchmarks.total() - failed:
            parts.append(f"benchmarks are incomplete on {counted(unfinished, noun)}")
        if slowed := sum(bool(soak.warning) for soak in self.soaks):
            parts.append(f"{counted(slowed, 'soak')} slowed down")
        if regressed:
            parts.append(counted(regressed, "regression"))
        elif self.changes["unchanged"] or self.changes["improved"]:
            parts.append("no regression found")
        if not parts and self.rankings:
            parts.append(f"{sum(len(it[0].lines) for it in self.rankings.values())} cases compared")
        if not parts and self.ab_tests:
            parts.append(counted(len(self.ab_tests), "A/B test"))
        if not parts and self.diagnoses:
            faults = sum(len(it.result.faults) for it in self.diagnoses)
            parts.append(f"{counted(faults, 'fault')} in {counted(len(self.diagnoses), 'graph')}")
        text = ", ".join(parts) or "nothing to compare yet"
        return text[0].upper() + text[1:]

    @property
    def status(self) -> str:
        verdicts = self.verdicts + self.benchmarks
        if self.changes["regressed"] or any(verdicts[verdict] for verdict in _BAD):
            return "bad"
        has_warning = any(soak.warning for soak in self.soaks)
        return "good" if set(verdicts) == {"PASS"} and not has_warning else "open"

    def groups(self, *verdicts: str) -> Iterator[tuple[list[MetricComparison], list[str]]]:
        """Yield each case's comparisons that have these verdicts, and what changed."""
        groups = defaultdict(list)
        for each in [it for it in self.comparisons if it.verdict in verdicts][:_MAX_CHANGES]:
            groups[
                each.host, each.route, each.model, repr([*map(each.params.get, SETUP_PARAMS)])
            ].append(each)
        for group in groups.values():
            changes = dict.fromkeys(str(change) for each in group for change in each.changes)
            yield group, [one_line(each, 200) for each in changes][:12]


def to_html(report: FleetReport) -> str:
    script = "".join(
        map(_asset, ("uplot/uPlot.iife.min.js", "charts.js", "scatter.js", "cards.js"))
    )
    trends = Trends(report.runs, report.comparisons, report.short)
    environment = _environment(report, autoescape=True)
    environment.filters["detail"] = _Details().take
    return environment.get_template("report.html.j2").render(
        report=report,
        trends=trends,
        data=Markup(to_script(trends.cards)),
        style=Markup("".join(map(_asset, ("uplot/uPlot.min.css", "theme.css", "report.css")))),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        licence=_asset("uplot/LICENSE"),
    )


def to_markdown(report: FleetReport) -> str:
    environment = _environment(report, autoescape=False)
    environment.filters["text"] = _as_markdown_text
    page = environment.get_template("report.md.j2").render(report=report).encode()
    if len(page) > _MAX_MARKDOWN_BYTES:
        page = page[:_MAX_MARKDOWN_BYTES].rpartition(b"\n")[0] + _MARKDOWN_WAS_CUT
    return page.decode()


class _Details:
    """A size limit for reasons and evidence. Passes and failures each get half of it."""

    def __init__(self) -> None:
        self._bytes_left = dict.fromkeys((True, False), _MAX_DETAIL_BYTES // 2)

    def take(self, text: str, passed: bool) -> str:
        text = clipped(text, 12_000 if self._bytes_left[passed] > 0 else 100)
        self._bytes_left[passed] -= len(escape(text).encode())
        return text


def _environment(report: FleetReport, autoescape: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=autoescape,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=counted,
        json=to_script,
        line=one_line,
        number=number,
        outline=outline,
        position=_position,
        precision=precision_of,
        settings=describe_settings,
        short=report.short,
        size=format_size,
        when=when,
        wording=wording_of,
    )
    return environment


def _subject(routes: Sequence[tuple[str, str]]) -> str:
    """Return what to call the results: routes, unless a host's route has several of them."""
    return "route" if len(set(routes)) == len(routes) else "case"


def _short_names(models: Iterable[str]) -> dict[str, str]:
    """Name each model by the shortest end of its path that no other model has."""
    ends = {}
    for model in models:
        parts = PureWindowsPath(model).parts[-_MAX_NAME_PARTS:]
        ends[model] = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
    uses = Counter(end for own in ends.values() for end in own)
    return {model: next((it for it in own if uses[it] == 1), model) for model, own in ends.items()}


def _asset(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")


def _position(ratio: float) -> float:
    """Return a ratio's position, in percent, on a logarithmic axis from 2/3 to 3/2."""
    return round(50 + 50 * max(-1, min(1, math.log(max(ratio, 1e-9), 1.5))), 1)


def _as_markdown_text(value: object, limit: int = 300) -> str:
    """Escape text for Markdown, so that it cannot form markup, table cells, links or mentions."""
    text = _MARKDOWN_LINK.sub("\u2060", one_line(str(value), limit))
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
