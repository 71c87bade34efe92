"""Format the table that ends a run with several models, with one row for each case."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..config.values import format_size
from ..results.record import Metric, Record
from ..tables import as_line, format_table
from ..tasks.task import Case
from .summaries import three_digits

_MIXED_KL = (
    "KL was measured on different positions or numbers of top tokens, so not all rows compare."
)


@dataclass(frozen=True)
class CaseRow:
    case: Case
    records: Sequence[Record]

    def metric(self, name: str) -> Metric | None:
        """Return the metric from the first test that has it, such as a sweep's first cell."""
        found = (record.metrics.get(name) for record in self.records)
        return next((metric for metric in found if metric and metric.values), None)

    def median(self, *names: str) -> float | None:
        """Return the median of the first of these metrics that was measured."""
        return next((statistics.median(it.values) for it in map(self.metric, names) if it), None)

    def evidence(self, test: str) -> dict[str, object]:
        return next((record.evidence for record in self.records if record.name == test), {})

    def peak_bytes(self) -> float | None:
        peak = self.evidence("memory").get("peak_bytes")
        return peak if isinstance(peak, int) else None

    def decode_rate(self) -> float | None:
        """Return the sweep's rate or, without a sweep, that of the twelve prompts."""
        requests = self.evidence("prompts").get("requests")
        rates = [it.get("decode_tok_s") for it in requests] if isinstance(requests, list) else []
        known = list(filter(None, rates))
        return self.median("decode_tok_s") or (statistics.median(known) if known else None)


# For each column: how to read a row's value, and how to show it.
_COLUMNS: dict[str, tuple[Callable[[CaseRow], float | None], Callable[[float], str]]] = {
    "size": (lambda row: row.case.weight_bytes, format_size),
    "peak memory": (CaseRow.peak_bytes, format_size),
    "decode tok/s": (CaseRow.decode_rate, three_digits),
    "samples/s": (lambda row: row.median("samples_s"), three_digits),
    "KL": (lambda row: row.median("kl_source"), "{:.4f}".format),
    "top-1 agreement": (lambda row: row.median("top1_source", "top1_agreement"), "{:.1%}".format),
}


def model_table(rows: Sequence[CaseRow]) -> str:
    """Return the table, without its empty columns. Return "" if there is nothing to compare."""
    columns = {}
    for title, (read, show) in _COLUMNS.items():
        values = list(map(read, rows))
        if any(value is not None for value in values):
            columns[title] = ["-" if value is None else show(value) for value in values]
    if not columns or len({row.case.route.settings.model for row in rows}) < 2:
        return ""
    names = [(row.case.route.settings.model, row.case.route.name, row.case.dtype) for row in rows]
    lines = [["model", "route", "type", *columns]]
    for (model, route, dtype), *cells in zip(names, *columns.values(), strict=True):
        lines.append([as_line(model), route, as_line(dtype or "-"), *cells])
    definitions = {metric.definition for row in rows if (metric := row.metric("kl_source"))}
    note = f"  {_MIXED_KL}\n" if len(definitions) > 1 else ""
    return format_table(lines, indent=2, right=range(3, len(lines[0]))) + note
