"""Print the closing tables in pytest's terminal."""

import re
from collections import Counter
from itertools import chain

import pytest

from ..config.secrets import scrub_data
from ..config.settings import CRITERIA, OPTIONS, dashed, pytest_flag
from ..results.record import Record
from ..results.verdict import CaseResults
from ..tables import as_line, as_message, escape_controls, format_table
from ..tasks.task import Case
from .measuring.limits import limit_checks
from .summaries import describe_time, describe_windows, labels_of, sweep_table

_COLOURS = {"passed": "green", "PASS": "green", "failed": "red", "error": "red", "FAIL": "red"}
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_VERDICT = re.compile(r"\bPASS\b")


def escape_report(report: pytest.TestReport, secrets: list[str]) -> None:
    """Escape the text that pytest prints about a test, and hide the secrets in that text."""

    def cleaned(text: str) -> str:
        return escape_controls(scrub_data(text, secrets))

    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        report.longrepr = path, line, as_message(cleaned(reason))
    elif isinstance(report.longrepr, str):
        report.longrepr = as_message(cleaned(report.longrepr))
    elif report.longrepr and cleaned(text := str(report.longrepr)) != text:
        report.longrepr = cleaned(text)  # This loses the colours, so do it only if needed.
    report.sections = [
        (title, cleaned(_COLOUR_CODE.sub("", text))) for title, text in report.sections
    ]


def show_table(terminal: pytest.TerminalReporter, case: Case, results: CaseResults) -> None:
    dtype = f" in {case.loaded_dtype}" if case.loaded_dtype else ""
    terminal.write_line("")
    terminal.write_line(
        as_line(f"{case.route.name}: {case.route.settings.model}{dtype}"), bold=True
    )
    for line in sweep_table(results.records):
        terminal.write_line(line)
    rows: list[tuple[str, str, str]]
    labelled = zip(labels_of(results.records), results.records, strict=True)
    rows = [(label, each.outcome, _details(each, results)) for label, each in labelled]
    rows += [(limit, "unverified", why) for limit, why in results.unchecked_limits.items()]
    pending = Counter(results.pending).items()
    rows += [(name, "not reached", f"{n} tests" if n > 1 else "") for name, n in pending]
    rows += [(name, "deselected", "") for name in results.absent()]
    rows += [(name, "left out", "") for name in results.left_out]
    rows.sort(key=lambda row: CRITERIA.index(row[0]) if row[0] in CRITERIA else len(CRITERIA))
    styled = [(name, (state, _COLOURS.get(state, "yellow")), text) for name, state, text in rows]
    terminal.write(format_table(styled, indent=2, colour=terminal.hasmarkup))
    if results.kind == "benchmark" and not results.route_is_missing:
        terminal.write_line(f"  {describe_windows(results.records)}")
    hints = [it.evidence.get("diagnose") for it in results.records if it.name in CRITERIA]
    for command in dict.fromkeys(chain(*filter(None, hints))):
        terminal.write_line(f"  To find the faulty node: {as_line(command)}")
    if case.route.reason:
        terminal.write_line(f"  {as_message(case.route.reason)}")


def show_pytest_option_names(terminal: pytest.TerminalReporter, records: list[Record]) -> None:
    """Print the pytest names of the CLI options that the records' reasons mention."""
    named = set(re.findall(r"--([a-z-]+)", " ".join(each.reason or "" for each in records)))
    spelled = [pytest_flag(name) for name in OPTIONS if dashed(name) in named]
    if prefixed := [each for each in spelled if each.startswith("--edge-")]:
        terminal.write_line(f"\nUnder pytest, the options named above are {', '.join(prefixed)}.")


def show_verdict(terminal: pytest.TerminalReporter, case: Case, results: CaseResults) -> None:
    suffix = " benchmarks" if results.kind == "benchmark" else ""
    line = f"{results.title}{suffix}: {results.verdict}"
    if case.observed_device:
        line += f" on {case.observed_device}"
    if case.route.emulated:
        line += ", emulated"
    if results.scope:
        outcome = "passed" if results.scope_passed else "did not pass"
        line += f"; only {', '.join(results.scope)}: {outcome}"
    terminal.write_line(as_line(line), bold=True, **{_COLOURS.get(results.verdict, "yellow"): True})


def _details(record: Record, results: CaseResults) -> str:
    reason = None if results.route_is_missing else record.reason
    within = [check for check in limit_checks(record) if check.ok]  # The reason has the others.
    texts = (describe_time(record), record.evidence.get("summary"), *within, reason)
    lines = "\n".join(str(text) for text in texts if text).split("\n")
    # A server's text may be in a reason. No line of that text may read as a verdict line.
    return "\n".join(f"| {line}" if _VERDICT.search(line) else line for line in lines)
