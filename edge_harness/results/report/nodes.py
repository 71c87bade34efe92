"""Prepare the report's two views of a graph's nodes: their error, and their time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import msgspec

from ..diagnosis import RecordedDiagnosis, RecordedError, diagnosis_of
from ..history.reading import Entry
from .evidence import amount
from .fleet import Row

_MAX_POINTS = 300
_MAX_BARS = 8
_TOPS_DB = (60, 120)
_BOTTOM_DB = -10


@dataclass(frozen=True)
class ErrorPoint:
    """A point of the chart. Positions are percentages from the left and from the top."""

    x: float
    own_y: float
    total_y: float | None
    is_fault: bool
    label: str


@dataclass(frozen=True)
class ErrorChart:
    against: str
    points: list[ErrorPoint]
    ticks: list[tuple[float, int]]
    """Each grid line's position and SNR."""


@dataclass(frozen=True)
class ShownDiagnosis:
    host: str
    route: str
    model: str
    ts: datetime
    outcome: str
    result: RecordedDiagnosis
    charts: list[ErrorChart]


class _Operator(msgspec.Struct):
    node: str
    op: str
    device: str
    seconds: float
    share: float


class _Profile(msgspec.Struct):
    operators: list[_Operator]
    profile_note: str | None = None


@dataclass(frozen=True)
class OperatorBar:
    op: str
    device: str
    seconds: float
    share: float
    slowest: str


@dataclass(frozen=True)
class OperatorTimes:
    row: Row
    bars: list[OperatorBar]
    note: str | None


def diagnoses_of(entries: Iterable[Entry]) -> Iterator[ShownDiagnosis]:
    """Yield the latest diagnosis of each graph on each host and route, newest first."""
    seen = set()
    for entry in sorted(entries, key=lambda entry: entry.ts)[::-1]:
        key = entry.host, entry.route, entry.model or ""
        if key not in seen and (result := diagnosis_of(entry)):
            seen.add(key)
            faulty = {name for fault in result.faults for name in (fault.node, *fault.nodes)}
            curves = {"the CPU": result.against_cpu, "the reference": result.against_reference}
            charts = [_chart(against, it, faulty) for against, it in curves.items() if it]
            yield ShownDiagnosis(*key, entry.ts, entry.outcome, result, charts)


def _chart(against: str, errors: Sequence[RecordedError], faulty: set[str]) -> ErrorChart:
    known = sorted(it.local_snr_db for it in errors if it.local_snr_db is not None)
    is_coarse = known and known[len(known) // 2] < _TOPS_DB[0]
    top = _TOPS_DB[0 if is_coarse else 1]

    def height(snr_db: float | None) -> float:
        shown = _BOTTOM_DB if snr_db is None else min(max(snr_db, _BOTTOM_DB), top)
        return round(100 * (top - shown) / (top - _BOTTOM_DB), 1)

    # A long graph shows the worst point of each stretch.
    size, points = -(-len(errors) // _MAX_POINTS), []
    for start in range(0, len(errors), size):
        it = max(errors[start : start + size], key=lambda it: height(it.local_snr_db))
        nodes = f"{it.nodes} nodes up to " if it.nodes > 1 else ""
        own = "no SNR" if it.local_snr_db is None else f"{it.local_snr_db:.1f} dB"
        total = "" if it.accumulated_snr_db is None else f", {it.accumulated_snr_db:.1f} dB in all"
        points.append(
            ErrorPoint(
                round(100 * (start + size / 2) / (len(errors) + size - 1), 2),
                height(it.local_snr_db),
                None if it.accumulated_snr_db is None else height(it.accumulated_snr_db),
                it.node in faulty and height(it.local_snr_db) > 0,
                f"{nodes}{it.node} ({it.op}): {own}{total}",
            )
        )
    return ErrorChart(against, points, [(height(it), it) for it in range(0, top + 1, top // 3)])


def operator_times_of(row: Row) -> OperatorTimes | None:
    """Return the time of each kind of operator on each device, the largest first."""
    try:
        profile = msgspec.convert(row.evidence("placement"), _Profile)
    except msgspec.ValidationError:
        return None
    groups: dict[tuple[str, str], list[_Operator]] = defaultdict(list)
    for it in profile.operators:
        if amount(it.seconds) is not None and amount(it.share) is not None:
            groups[it.op, it.device].append(it)
    bars = [
        OperatorBar(
            *key,
            sum(it.seconds for it in group),
            min(1, sum(it.share for it in group)),
            max(group, key=lambda it: it.seconds).node,
        )
        for key, group in groups.items()
    ]
    bars.sort(key=lambda it: -it.seconds)
    return OperatorTimes(row, bars[:_MAX_BARS], profile.profile_note) if bars else None
