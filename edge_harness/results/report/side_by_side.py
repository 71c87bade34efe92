"""Rank the cases of each task by speed, memory and quality, and build the chart's data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..compare.runs import MetricKey
from ..key_metrics import AGAINST_LABELS, QUALITIES, SHARES, SPEEDS
from ..wording import describe_setup, one_line, precision_of
from .candidates import LEAST_KL, MEMORY, Candidate, Load, Reading

_MAX_TASKS, _MAX_LOADS, _MAX_LINES = 8, 6, 40
_TITLES = {**SPEEDS, MEMORY.name: "Peak memory", **QUALITIES}
_AXIS_UNITS = {MEMORY.name: ("MiB", 2**-20), **dict.fromkeys(SHARES, ("%", 100.0))}
_NOISE = 1.2  # Separate runs of the same setup can differ by this factor on a busy host.


@dataclass(frozen=True, eq=False)
class RankedCase:
    """A row of the table, and a point of the chart."""

    case: Candidate
    number: int
    label: str
    colour: int
    readings: dict[str, Reading]

    def is_ranked(self, metric: str) -> bool:
        """Return whether the value can be the best. An emulator's output counts, not its speed."""
        is_emulated = self.case.is_emulated and metric not in QUALITIES
        reading = self.readings.get(metric)
        return bool(reading and not (reading.caveat or is_emulated or self.case.verdict == "FAIL"))


class Column:
    def __init__(self, name: str, lines: Sequence[RankedCase]) -> None:
        readings = [line.readings[name] for line in lines if name in line.readings]
        self.name, self.title = name, _TITLES[name]
        self.metric: MetricKey = readings[0].metric
        self.largest = max(reading.value for reading in readings)
        self.is_mixed = len({reading.method for reading in readings}) > 1
        ranked = sorted(
            (line for line in lines if line.is_ranked(name)),
            key=lambda line: line.readings[name].value,
            reverse=self.metric.better == "higher",
        )
        # Values that are shown as equal share the first place. One value alone is not the best.
        shown = [str(line.readings[name]) for line in ranked]
        self.best = ranked[: shown.count(shown[0])] if ranked[1:] else []
        self.runner_up = next(iter(ranked[len(self.best) :]), None) if self.best else None

    @property
    def distinction(self) -> str:
        if self.name in SPEEDS:
            return "Fastest"
        if self.metric == MEMORY:
            return "Smallest"
        return "Most accurate" if self.name in AGAINST_LABELS else "Closest to its source"

    @property
    def is_close(self) -> bool:
        """Whether noise between runs could explain the lead in speed."""
        if self.name not in SPEEDS or not self.runner_up:
            return False
        low, high = sorted(it.readings[self.name].value for it in (self.best[0], self.runner_up))
        return high < low * _NOISE

    def percent(self, reading: Reading) -> float:
        """Return the length of a reading's bar."""
        return round(100 * max(0, reading.value) / self.largest, 1) if self.largest > 0 else 0

    def axis(self) -> dict[str, Any]:
        unit, _ = _AXIS_UNITS.get(self.name, (one_line(self.metric.unit, 20), 1))
        title = self.title if unit in ("", "ratio") else f"{self.title} ({unit})"
        return {"title": title, "better": self.metric.better, "isLog": self.name == "kl_source"}

    def position(self, reading: Reading) -> float:
        """Return a reading in the unit of the axis."""
        _, factor = _AXIS_UNITS.get(self.name, ("", 1))
        return max(reading.value, LEAST_KL) if self.name == "kl_source" else reading.value * factor


class CaseRanking:
    """The cases of one task under one load, fastest first."""

    def __init__(
        self, cases: Sequence[Candidate], load: Load | None, short: Callable[[str], str]
    ) -> None:
        self.load = load
        measured = sorted((it for it in cases if it.readings(load)), key=self._slowness)
        shown, self.left_out = measured[:_MAX_LINES], len(measured[_MAX_LINES:])
        colours = {model: at for at, model in enumerate(sorted({case.model for case in cases}))}
        self.lines = [
            RankedCase(it, number, _label(it, shown, short), colours[it.model], it.readings(load))
            for number, it in enumerate(shown, 1)
        ]
        speeds, memory, qualities = map(self._columns, (SPEEDS, [MEMORY.name], QUALITIES))
        self.columns = [*speeds, *memory, *qualities]
        self.leads = [it[0] for it in (speeds, memory, qualities) if it and it[0].best]
        others = qualities or memory
        self.chart = self._chart(speeds[0], others[0]) if speeds and others else None

    @property
    def notes(self) -> list[str]:
        """What a reader must know to compare the values."""
        columns, notes = self.columns, []
        if any(it.name in QUALITIES and it.name not in AGAINST_LABELS for it in columns):
            notes.append(
                "Agreement with the source shows what a precision or runtime costs each model. "
                "It does not show which source model is better."
            )
        if mixed := [it.title for it in columns if it.is_mixed]:
            notes.append(f"Not measured in the same way for all cases: {', '.join(mixed)}.")
        if any(not line.is_ranked(name) for line in self.lines for name in line.readings):
            notes.append("Failed, unverified, emulated and dirty results are not ranked.")
        if self.left_out:
            notes.append(f"{self.left_out} slower cases are left out. Pass --host or --route.")
        return notes

    def _slowness(self, case: Candidate) -> tuple[bool, bool, float]:
        if not self.load or self.load not in case.speeds:
            return True, case.is_emulated, 0
        speed = case.speeds[self.load][self.load.speed]
        sign = -1 if speed.metric.better == "higher" else 1
        return False, case.is_emulated, sign * speed.value

    def _columns(self, names: Iterable[str]) -> list[Column]:
        measured = [name for name in names if any(name in line.readings for line in self.lines)]
        return [Column(name, self.lines) for name in measured[:2]]

    def _chart(self, across: Column, up: Column) -> dict[str, Any] | None:
        points = [
            {
                "number": line.number,
                "label": line.label,
                "colour": line.colour,
                "x": across.position(line.readings[across.name]),
                "y": up.position(line.readings[up.name]),
                "bytes": (memory := line.readings.get(MEMORY.name)) and memory.value,
                "isRanked": line.is_ranked(across.name) and line.is_ranked(up.name),
                "values": [f"{it.title}: {line.readings[it.name]}" for it in (across, up)],
            }
            for line in self.lines
            if {across.name, up.name} <= line.readings.keys()
        ]
        title = f"{'Quality' if up.name in QUALITIES else 'Memory'} against speed"
        chart = {"title": title, "x": across.axis(), "y": up.axis(), "points": points}
        return chart if points[1:] else None


def rankings_of(
    candidates: Iterable[Candidate], short: Callable[[str], str]
) -> dict[str, list[CaseRanking]]:
    """Return each task's rankings. The load that most of its cases were measured with is first."""
    tasks = defaultdict(list)
    for each in candidates:
        tasks[each.task].append(each)
    found = {}
    for task, cases in list(tasks.items())[:_MAX_TASKS]:
        counts = Counter(load for case in cases for load in case.speeds)
        loads = sorted(counts, key=lambda load: (-counts[load], [*SPEEDS].index(load.speed)))
        shared = [load for load in loads if counts[load] > 1][:_MAX_LOADS]
        rankings = [CaseRanking(cases, load, short) for load in shared or loads[:1]]
        rankings = rankings or [CaseRanking(cases, None, short)]
        if rankings[0].lines[1:]:
            found[task] = rankings
    return found


def _label(case: Candidate, cases: Sequence[Candidate], short: Callable[[str], str]) -> str:
    """Name the model and precision, and whatever else tells the case from the others."""
    words = [f"{one_line(short(case.model), 60)} {precision_of(case.params)}".strip()]
    words += [case.route] if any(it.route != case.route for it in cases) else []
    words += [case.host] if any(it.host != case.host for it in cases) else []
    place = (case.host, case.route, case.model, case.params.get("dtype"))
    twins = [it for it in cases if (it.host, it.route, it.model, it.params.get("dtype")) == place]
    own = {k: v for k, v in case.params.items() if any(it.params.get(k) != v for it in twins)}
    return one_line(", ".join(filter(None, [*words, describe_setup(own)])), 120)
