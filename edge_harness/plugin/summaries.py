"""Format benchmark metrics for the closing table."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import fields

from ..bench.cells import Cell
from ..results.record import Record
from ..results.wording import one_line
from ..tables import format_table

# For each metric: the column's title, its unit, and the factor that converts to that unit.
_COLUMNS = {
    "ttft_s": ("ttft", "ms", 1000),
    "itl_s": ("itl", "ms", 1000),
    "decode_tok_s": ("decode", "tok/s", 1),
    "total_decode_tok_s": ("total", "tok/s", 1),
    "peak_tok_s": ("peak", "tok/s", 1),
    "prefill_tok_s": ("prefill", "tok/s", 1),
    "energy_j_per_token": ("energy", "J/token", 1),
}


def labels_of(records: Sequence[Record]) -> list[str]:
    """Return each record's name and sweep cell, and the params that tell equal names apart."""
    names = list(map(_name_of, records))
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name, record in zip(names, records, strict=True):
        for key, value in record.params.items():
            seen[name, key].add(repr(value))
    labels = []
    for name, record in zip(names, records, strict=True):
        own = [f"{key}={it}" for key, it in record.params.items() if len(seen[name, key]) > 1]
        labels.append(f"{name}[{one_line(', '.join(own), 80)}]" if own else name)
    # Equal or very long params leave two labels the same.
    totals, counts = Counter(labels), Counter[str]()
    for index, label in enumerate(labels):
        counts[label] += 1
        labels[index] += f" #{counts[label]}" if totals[label] > 1 else ""
    return labels


def sweep_table(records: Sequence[Record]) -> list[str]:
    """Return the lines of a table with the median and p95 of each sweep cell."""
    measured = [it for it in records if it.name == "sweep" and "statistics" in it.evidence]
    columns = {
        name: column
        for name, column in _COLUMNS.items()
        if any(name in record.metrics for record in measured)
    }
    if not columns:
        return []
    rows = [["", "", *(str(column[line]) for column in columns.values())] for line in (0, 1)]
    for record in measured:
        mark = "" if record.outcome == "passed" else f"({record.outcome})"
        for label, statistic in ((str(_cell_of(record) or ""), "median"), (mark, "p95")):
            known = record.evidence["statistics"]
            values = [
                three_digits(known[name][statistic] * scale) if name in known else "-"
                for name, (_, _, scale) in columns.items()
            ]
            rows.append([label, statistic, *values])
    return [*format_table(rows, indent=2, right=range(2, len(rows[0]))).splitlines(), ""]


def describe_time(record: Record) -> str | None:
    """Summarise the timings from pytest-benchmark. Return None if there are none."""
    match record.evidence.get("statistics"):  # A test can also store its own "statistics".
        case {"time_s": {"median": float(median), "p95": float(p95), "count": int(count)}}:
            return f"median {_duration(median)}, p95 {_duration(p95)}, {count:,} rounds"
    return None


def describe_windows(records: Sequence[Record]) -> str:
    windows = [record.window for record in records if record.window]
    if not windows:
        return "These benchmarks ran without a gate. For results to publish, pass --clean-window."
    watched, unwatched = (
        ", ".join(dict.fromkeys(name for window in windows for name in window[key])) or "nothing"
        for key in ("watched", "unwatched")
    )
    clean = sum(window["clean"] for window in windows)
    return f"Clean windows: {clean} of {len(windows)}. Watched: {watched}. Unwatched: {unwatched}."


def _name_of(record: Record) -> str:
    cell = str(_cell_of(record) or "")
    if record.name == "capacity":  # Its cell has the ceiling of the search, not the result.
        cell = cell.rpartition("-")[0]
    return f"{record.name} {cell}".strip()


def _cell_of(record: Record) -> Cell | None:
    sizes = {it.name: record.params[it.name] for it in fields(Cell) if it.name in record.params}
    try:
        return Cell(**sizes)
    except TypeError:
        return None


def _duration(seconds: float) -> str:
    units = ((1, "s"), (1e3, "ms"), (1e6, "us"))
    scale, unit = next((each for each in units if seconds * each[0] >= 1), (1e9, "ns"))
    return f"{three_digits(seconds * scale)} {unit}"


def three_digits(value: float) -> str:
    decimals = 2 - math.floor(math.log10(value)) if 0 < value < 100 else 0
    return f"{value:,.{decimals}f}"
