"""Read the timeline of one request from each pipeline's benchmark, and lay it out."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

import msgspec

from .findings import read_evidence
from .fleet import CurrentCase

_MAX_STAGES, _MAX_SPANS = 16, 200
_MOST_TICKS = 8

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Spans = list[tuple[_Seconds, _Seconds]]


class _StageSpans(msgspec.Struct):
    name: str
    busy: _Spans
    held: _Spans
    outputs: list[_Seconds]


class _Request(msgspec.Struct):
    first_output_s: _Seconds
    latency_s: Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]
    stages: list[_StageSpans]
    playback: _Spans


class StageMedians(msgspec.Struct):
    name: str
    route: str
    busy_s: _Seconds
    waiting_s: _Seconds
    slowdown: _Seconds | None


class _Evidence(msgspec.Struct):
    stages: list[StageMedians]
    timeline: _Request


@dataclass(frozen=True)
class Bar:
    """A span of time. `left` and `width` are percentages of the axis."""

    kind: str
    left: float
    width: float
    title: str


@dataclass(frozen=True)
class Lane:
    name: str
    bars: list[Bar]
    times: StageMedians | None = None


@dataclass(frozen=True)
class RequestChart:
    case: CurrentCase
    params: dict[str, Any]
    first_output_s: float
    latency_s: float
    lanes: list[Lane]
    ticks: list[tuple[float, float]]
    """Each tick's seconds and position."""


def timelines_of(cases: Iterable[CurrentCase]) -> Iterator[RequestChart]:
    for case in cases:
        for series, result in case.results.items():
            if series.name == "pipeline" and (seen := read_evidence(result, _Evidence)):
                yield _lay_out(case, series.setup, seen)


def _lay_out(case: CurrentCase, params: dict[str, Any], seen: _Evidence) -> RequestChart:
    request = seen.timeline
    # Playback lasts far longer than the work, so only its start is drawn.
    length_s = request.latency_s * 1.06

    def bars(kind: str, spans: Iterable[tuple[float, float]]) -> Iterator[Bar]:
        for start, end in list(spans)[:_MAX_SPANS]:
            left, right = (round(100 * min(it / length_s, 1), 2) for it in (start, end))
            when = f"at {start:.3g} s" if start == end else f"from {start:.3g} s to {end:.3g} s"
            yield Bar(kind, left, round(max(0, right - left), 2), f"{kind} {when}")

    times = {stage.name: stage for stage in seen.stages}
    lanes = []
    for stage in request.stages[:_MAX_STAGES]:
        outputs = bars("output", zip(stage.outputs, stage.outputs, strict=True))
        own = [*bars("busy", stage.busy), *bars("held", stage.held), *outputs]
        lanes.append(Lane(stage.name, own, times.get(stage.name)))
    if played := request.playback:
        gaps = ((before[1], after[0]) for before, after in pairwise(played))
        lanes.append(Lane("playback", [*bars("playing", played), *bars("stall", gaps)]))
    power = 10.0 ** math.floor(math.log10(length_s / _MOST_TICKS))
    step = next(it * power for it in (1, 2, 5, 10, 20) if length_s / (it * power) <= _MOST_TICKS)
    seconds = (number * step for number in range(int(request.latency_s / step) + 1))
    ticks = [(it, round(100 * it / length_s, 2)) for it in seconds]
    return RequestChart(case, params, request.first_output_s, request.latency_s, lanes, ticks)
