"""`edge-harness compare` and `edge-harness matrix`"""

import argparse
import logging
import math
import socket
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

from ...errors import BadInput, ExitStatus
from ...results.ab import ab_result_of
from ...results.compare.comparison import MetricComparison, by_severity, wording_of
from ...results.compare.continuity import continue_series
from ...results.compare.runs import CaseRun, clock_warnings, gather, latest
from ...results.compare.sides import Side, compare_sides, find_run, side_of
from ...results.diagnosis import diagnosis_of
from ...results.history.imported import Origin
from ...results.history.importers import import_file
from ...results.history.reading import Entry, decode_entry, read_history
from ...results.matrix import load_matrix
from ...results.record import to_json
from ...results.wording import counted, number, one_line, precision_of
from ...routes.table import Config
from ...tables import print_table
from ..progress import showing_progress
from ..result import Result
from .history import existing, is_chosen

_log = logging.getLogger(__name__)


class Sources:
    """The runs selected by the options of `compare` and `report`."""

    def __init__(self, config: Config, arguments: argparse.Namespace) -> None:
        if arguments.sent and not arguments.matrix:
            raise BadInput("--sent needs --matrix, which lists the expected hosts. Pass both.")
        self._settings, self._arguments = config.settings, arguments
        self._matrix = load_matrix(arguments.matrix) if arguments.matrix else None
        self._ab_entries: dict[Path, list[Entry]] = {}
        # The history is read lazily, because two files can be compared without a history.
        self.history = cache(lambda: self._gather(existing(self._settings.history), arguments.sent))

    def file(self, path: Path) -> list[CaseRun]:
        """Read the runs in a history file or in another tool's result file."""
        try:
            return self._gather(path)
        except BadInput:
            records = import_file(path, Origin(self._settings.host or socket.gethostname()))
            if not records:
                raise
            return gather(decode_entry(to_json(record).decode()) for record in records)

    def baselines(self) -> list[str]:
        """Return the ids of the baseline runs, from --baseline and from the matrix."""
        hosts = {run.host for run in self.history()} if self._matrix else ()
        listed = self._matrix.baselines_of(hosts) if self._matrix else []
        return [*self._arguments.baseline, *filter(self._is_known, listed)]

    def latest_comparisons(self) -> list[MetricComparison]:
        """Compare the latest runs that were sent. Include earlier regressions that are unfixed."""
        base = Side(self.history())
        return compare_sides(base, latest(self.sent), self._arguments.threshold, self.baselines())

    @cached_property
    def sent(self) -> list[CaseRun]:
        """The runs that --sent lists, or all runs without that option."""
        if not self._arguments.sent:
            return self.history()
        keys = {run.key for run in self._gather(self._arguments.sent)}
        return [run for run in self.history() if run.key in keys]

    def ab_entries(self) -> list[Entry]:
        """Return the A/B tests and diagnoses that go with `sent`, once that has been read."""
        return self._ab_entries[self._arguments.sent or self._settings.history]

    def missing(self) -> list[tuple[str, str]]:
        """Return each (host, route) of the matrix that sent no acceptance run."""
        if not self._matrix:
            return []
        hosts, routes = self._arguments.only_hosts, self._arguments.only_routes
        received = (run for run in self.sent if run.kind == "criterion" or not self._arguments.sent)
        return [
            (host, route)
            for host, route in self._matrix.missing((run.host, run.route) for run in received)
            if host in (hosts or [host]) and (route in (routes or [route]) or "all" in routes)
        ]

    def _is_known(self, baseline: str) -> bool:
        """Return whether the run exists. Only warn if not, so the report is still written."""
        try:
            return bool(find_run(self.history(), baseline))
        except BadInput as error:
            _log.warning("A baseline in the matrix is ignored: %s", error)
            return False

    def _gather(self, path: Path, also: Path | None = None) -> list[CaseRun]:
        records = chain(read_history(path), read_history(also) if also else ())
        ab_entries = self._ab_entries[path] = []

        def chosen_entries() -> Iterator[Entry]:
            for entry in filter(self._is_chosen, map(itemgetter(0), records)):
                if ab_result_of(entry) or diagnosis_of(entry):
                    ab_entries.append(entry)
                yield entry

        runs = continue_series(gather(chosen_entries()))
        for warning in clock_warnings(runs) if path != self._arguments.sent else ():
            _log.warning(one_line(warning, 600))
        if not (runs or ab_entries or self._matrix):
            is_filtered = self._arguments.only_hosts or self._arguments.only_routes
            chosen = " for that host and route" if is_filtered else ""
            raise BadInput(f'{path} has no records{chosen}. See "edge-harness history list".')
        return runs

    def _is_chosen(self, entry: Entry) -> bool:
        is_listed = not self._matrix or self._matrix.lists(entry.host, entry.route)
        return is_listed and is_chosen(entry, self._arguments)


def compare(config: Config, arguments: argparse.Namespace) -> Result:
    sources = Sources(config, arguments)
    with showing_progress():
        comparisons, missing = _comparisons(sources, arguments), sources.missing()
    _show(comparisons, arguments.all or bool(arguments.new))
    for host, route in missing:
        print(f"{host}, {route}: MISSING. No acceptance run was received.")
    if advice := _advice(comparisons):
        print(advice)
    counts = Counter(each.verdict for each in by_severity(comparisons))
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    percent = arguments.threshold * 100
    print(f"{summary or 'Nothing to compare yet'}, at a threshold of {percent:g}%.")
    undecided = counts["inconclusive"] + counts["incomparable"]
    failed = missing or counts["regressed"] or (arguments.strict and undecided)
    return ExitStatus.FAILED if failed else ExitStatus.PASSED, {
        "comparisons": comparisons,
        "missing": [{"host": host, "route": route} for host, route in missing],
        "threshold": arguments.threshold,
    }


def matrix(_: Config, arguments: argparse.Namespace) -> Result:
    jobs = load_matrix(arguments.matrix).jobs()
    print_table((job["host"], job["routes"], " ".join(job["labels"])) for job in jobs)
    return ExitStatus.PASSED, {"include": jobs}


def _comparisons(sources: Sources, arguments: argparse.Namespace) -> list[MetricComparison]:
    if arguments.base is None:
        return sources.latest_comparisons()
    base = side_of(arguments.base, sources.history, sources.file)
    older: list[CaseRun] = []
    if arguments.new is None:
        shared = {(run.host, run.route, run.kind) for run in base.named or base.runs}
        new = latest(sources.history())
        new = [run for run in new if (run.host, run.route, run.kind) in shared] or new
    else:
        side = side_of(arguments.new, sources.history, sources.file)
        new = side.named or latest(side.runs)
        older = side.runs if side.is_group or not side.named else []
    if base.named and set(new) <= set(base.named):
        raise BadInput(f"Both sides are {new[0].run_id}. Name an earlier run as BASE.")
    threshold, baselines = arguments.threshold, sources.baselines()
    return compare_sides(base, new, threshold, baselines, may_differ=True, older_new=older)


def _show(comparisons: Iterable[MetricComparison], show_unchanged: bool) -> None:
    def place(each: MetricComparison) -> tuple[str, str, str]:
        return each.host, each.route, f"{each.model} {precision_of(each.params)}".strip()

    for heading, group in groupby(sorted(comparisons, key=place), place):
        shown = [it for it in by_severity(group) if show_unchanged or it.verdict != "unchanged"]
        if not shown:
            continue
        print(one_line(", ".join(heading)))
        print_table([_row(it) for it in shown if it.reason_code != "no_earlier_run"], indent=2)
        if count := sum(each.reason_code == "no_earlier_run" for each in shown):
            print(f"  inconclusive: no earlier run has {counted(count, 'metric')} of this run.")
        changes = dict.fromkeys((each.base_run, it) for each in shown for it in each.changes)
        for base_run, change in changes:
            print(f"  changed since {one_line(f'{base_run}: {change}', 200)}")
        for run_id in dict.fromkeys(each.new_run for each in shown if each.verdict == "regressed"):
            print(f"  If this change is intended, accept it with --baseline {one_line(run_id)}")
        print()


def _advice(comparisons: Sequence[MetricComparison]) -> str | None:
    """Return what the undecided comparisons could have detected, and what would decide them."""
    ab = 'To decide now, measure both sides in pairs with "edge-harness ab".'
    noisy = (it.interval for it in comparisons if it.reason_code == "too_noisy")
    if factors := [math.sqrt(high / low) for low, high in filter(None, noisy)]:
        return (
            f"The runs vary too much to decide {counted(len(factors), 'metric')}. Typically, a run "
            f"must be {number(statistics.median(factors))} times slower to be detected. {ab}"
        )
    if any(each.reason_code == "too_few_runs" for each in comparisons):
        return f"It takes three earlier runs to measure how much runs vary on a host. {ab}"
    return None


def _row(comparison: MetricComparison) -> list[str]:
    words, reason = wording_of(comparison), one_line(comparison.reason or "", 100)
    cells = words.test, comparison.metric, words.values, words.change, words.interval
    return [comparison.verdict, *map(one_line, cells), reason]
