"""Convert records to CSV that is safe to open in a spreadsheet."""

import csv
import io
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .ab import ab_result_of
from .history.reading import Entry, as_object
from .record import to_json
from .wording import one_line

_PARAMS = (
    *("task", "dtype", "device", "threads", "variant", "emulated"),
    *("prompt_tokens", "gen_tokens", "context_tokens", "concurrency"),
)
COLUMNS = (
    *("run_id", "ts", "host", "route", "model", "kind", "name", "outcome", "window"),
    *_PARAMS,
    *("other_params", "metric", "unit", "better"),
    *("count", "median", "mean", "stdev", "min", "p95", "max", "definition"),
)
# Where a formula could start. In many languages, a spreadsheet also splits a line at semicolons.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[ "]*[-+=@\uff0b\uff0d\uff1d\uff20])')
_MAX_CELL = 32_000  # Excel's limit is 32,767 characters.


def to_csv(entries: Iterable[Entry]) -> tuple[str, int]:
    """Return a table with one row for each metric of each record, and the number of rows."""
    text, count = io.StringIO(), 0
    text.write("\ufeff")  # Without this mark, Excel does not read the file as UTF-8.
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for entry in entries:
        for row in _rows(entry):
            writer.writerow(row)
            count += 1
    return text.getvalue(), count


def _rows(entry: Entry) -> Iterator[list[object]]:
    params = as_object(entry.params)
    shared = side_a = _case_cells(entry, entry.route, entry.model, params)
    if ab := ab_result_of(entry):  # The record's own keys describe side B.
        of_a = {"dtype": ab.a.dtype, "a": ab.a.label, "b": ab.b.label}
        side_a = _case_cells(entry, ab.a.route, ab.a.model, of_a)
    for name, metric in (entry.metrics or {}).items():
        if metric:
            values = sorted(each for each in metric.values or () if each is not None)
            described = (name, metric.unit, metric.better, *_statistics(values), metric.definition)
            yield [*(side_a if name.startswith("a.") else shared), *map(_cell, described)]


def _case_cells(
    entry: Entry, route: str, model: str | None, params: dict[str, Any]
) -> list[object]:
    others = {key: it for key, it in params.items() if key not in _PARAMS}
    window = ("clean" if entry.window.clean else "dirty") if entry.window else None
    record = [entry.run_id, entry.ts.isoformat(), entry.host, route, model]
    record += [entry.kind, entry.name, entry.outcome, window]
    return [_cell(each) for each in (*record, *map(params.get, _PARAMS), others or None)]


def _statistics(ordered: Sequence[float]) -> list[float | None]:
    if not (count := len(ordered)):
        return [0, *[None] * 6]
    mean = sum(ordered) / count
    stdev = math.dist(ordered, [mean] * count) / math.sqrt(count - 1) if count > 1 else None
    p95 = statistics.quantiles(ordered, n=20, method="inclusive")[-1] if count > 1 else mean
    return [count, statistics.median(ordered), mean, stdev, ordered[0], p95, ordered[-1]]


def _cell(value: object) -> object:
    """Return a number as it is. Put an apostrophe before text that would be read as a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else to_json(value).decode()
    return _FORMULA.sub("'", one_line(text, _MAX_CELL))
