"""Time the chain and each of its stages, for the `pipeline` benchmark and for `ab`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Any, Literal

from ...errors import Unverified
from ...sessions.session import Session
from ...worker.wire.tensors import Tensors
from ..speech.audio import Audio
from ..workload import AbWorkload, Outputs
from .route import PIPELINE
from .running.model import Pipeline
from .running.request import PipelineRequest
from .running.stages import Stage
from .running.trace import StageTrace, State

Metrics = dict[str, tuple[str, Literal["higher", "lower"]]]

METRICS: Metrics = {
    "first_output_s": ("s", "lower"),
    "latency_s": ("s", "lower"),
    "rtf": ("ratio", "lower"),
    "stalls": ("count", "lower"),
}
_DEFAULT_S, _MAX_RUNS = 5.0, 200
_MAX_SPANS = 200


def metrics_of(stages: Sequence[Stage]) -> Metrics:
    """Return the metrics that a chain of these stages has."""
    speaks, listens = stages[-1].task.gives == "audio", stages[0].task.takes == "audio"
    absent = {"rtf": not (speaks or listens), "stalls": not speaks}
    return {name: it for name, it in METRICS.items() if not absent.get(name)}


def chain_timings(request: PipelineRequest) -> dict[str, float]:
    """Return a finished request's metrics. A request without output has none."""
    if not request.arrivals or request.traces[-1].output is None:
        return {}
    latency_s = request.arrivals[-1][0]
    timings = {"first_output_s": request.arrivals[0][0], "latency_s": latency_s}
    if played := playback(request):
        timings["rtf"] = latency_s / sum(end - start for start, end in played)
        timings["stalls"] = len(played) - 1
    elif request.stages[0].task.takes == "audio":
        timings["rtf"] = latency_s * int(request.sample["rate"]) / len(request.sample["audio"])
    return timings


def playback(request: PipelineRequest) -> list[tuple[float, float]]:
    """Return when the audio sounds if it is played as it arrives. Each gap is a stall."""
    played: list[tuple[float, float]] = []
    for arrival_s, piece in request.arrivals:
        if isinstance(piece, Audio) and piece.seconds:
            start, end = played.pop() if played and arrival_s <= played[-1][1] else [arrival_s] * 2
            played.append((start, end + piece.seconds))
    return played


@dataclass
class StageTimes:
    """A stage's medians over the timed requests."""

    name: str
    route: str
    busy_s: float
    waiting_s: float
    """The time without work until the stage was done: for its input, or for room in its queue."""
    held_s: float
    """The part of `waiting_s` in which its queue was full."""
    alone_s: float
    """The time for the same input while the other stages are idle."""
    slowdown: float | None
    """`busy_s` over `alone_s`, request by request."""

    def __str__(self) -> str:
        times = f"busy {self.busy_s:.3f} s, waiting {self.waiting_s:.3f} s"
        slowdown = f", {self.slowdown:.2f} times as long as alone" if self.slowdown else ""
        return f"{self.name} on {self.route}: {times}{slowdown}"


@dataclass
class PipelineTimings:
    values: dict[str, list[float]]
    stages: list[StageTimes]
    timeline: dict[str, Any]
    """The request with the median latency."""
    without_output: int

    def to_json(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self).items() if name != "values"}

    def __str__(self) -> str:
        medians = (f"{name} {statistics.median(it):.3g}" for name, it in self.values.items())
        chain = f"{', '.join(medians)} (medians of {len(self.values['latency_s']):,} requests)"
        silent = [f"{self.without_output:,} more gave no output"] if self.without_output else []
        return "\n".join([chain, *silent, *map(str, self.stages)])


async def time_pipeline(
    pipeline: Pipeline, samples: list[Tensors], runs: int | None, warm_up: int
) -> PipelineTimings:
    """Time `runs` requests, or by default whole passes over the samples for five seconds."""
    # A device with static shapes compiles each bucket at its first use.
    compiles = any(stage.route.needs_static_shapes for stage in pipeline.stages)
    for sample in islice(cycle(samples), max(warm_up, len(samples) * compiles)):
        await (await pipeline.start(sample)).finish()
    values, timelines = defaultdict(list), []
    seconds: list[list[tuple[float, ...]]] = [[] for _ in pipeline.stages]

    async def repeat_alone(request: PipelineRequest) -> None:
        for stage, trace, own in zip(pipeline.stages, request.traces, seconds, strict=True):
            busy_s, held_s = trace.seconds(State.BUSY), trace.seconds(State.HELD)
            waiting_s = trace.seconds(State.WAITING) + held_s
            own.append((busy_s, waiting_s, held_s, await _time_alone(stage, trace)))

    previous: PipelineRequest | None = None
    until = time.monotonic() + _DEFAULT_S
    for done, sample in zip(count(1), cycle(samples)):
        request = await (await pipeline.start(sample)).finish()
        if timings := chain_timings(request):
            for name, value in timings.items():
                values[name].append(value)
            timelines.append(_timeline(request))
            if previous:  # Not the latest request, whose prompt a runtime may still have cached.
                await repeat_alone(previous)
            previous = request
        is_enough = not done % len(samples) and (done >= _MAX_RUNS or time.monotonic() > until)
        if done == runs or (is_enough and not runs):
            break
    if not previous:
        raise Unverified('No request gave any output to time. "edge-harness accept" says why.')
    await repeat_alone(previous)
    typical = timelines[values["latency_s"].index(statistics.median_low(values["latency_s"]))]
    stages = list(map(_stage_times, pipeline.stages, seconds))
    return PipelineTimings(dict(values), stages, typical, done - len(timelines))


async def _time_alone(stage: Stage, in_chain: StageTrace) -> float:
    async def discard(_: object) -> None:
        pass

    trace = StageTrace(stage.name)
    with stage.named_in_errors():
        for call in in_chain.calls:
            await stage.work(call.sample, trace, discard, at_length=False)
    return trace.now_s()


def _stage_times(stage: Stage, seconds: list[tuple[float, ...]]) -> StageTimes:
    busy_s, waiting_s, held_s, alone_s = map(statistics.median, zip(*seconds, strict=True))
    ratios = [busy / alone for busy, *_, alone in seconds if busy]
    slowdown = statistics.median(ratios) if ratios else None
    return StageTimes(stage.name, stage.route.name, busy_s, waiting_s, held_s, alone_s, slowdown)


def _timeline(request: PipelineRequest) -> dict[str, Any]:
    def rounded(*seconds: float) -> list[float]:
        return [round(it, 4) for it in seconds]

    def spans(trace: StageTrace, state: State) -> list[list[float]]:
        return [rounded(it.start_s, it.end_s) for it in trace.spans if it.state is state]

    return {
        "first_output_s": request.arrivals[0][0],
        "latency_s": request.arrivals[-1][0],
        "stages": [
            {
                "name": trace.name,
                "busy": spans(trace, State.BUSY)[:_MAX_SPANS],
                "held": spans(trace, State.HELD)[:_MAX_SPANS],
                "outputs": rounded(*(ready_s for ready_s, _ in trace.outputs[:_MAX_SPANS])),
            }
            for trace in request.traces
        ],
        "playback": [rounded(*span) for span in playback(request)[:_MAX_SPANS]],
    }


class PipelineWorkload(AbWorkload):
    """One request. The whole chain decides the verdict, and the stages' times explain it."""

    def __init__(
        self,
        stages: Sequence[Stage],
        load: Callable[[], Awaitable[Pipeline]],
        samples: list[Tensors],
    ) -> None:
        self._load, self._samples, self.params = load, samples, {"task": PIPELINE}
        self._stage_of = {f"{stage.name}.busy_s": stage.name for stage in stages}
        self.explaining = frozenset(self._stage_of)
        self.metrics = metrics_of(stages) | dict.fromkeys(self._stage_of, ("s", "lower"))

    async def load(self) -> Sequence[Session]:
        self._pipeline = await self._load()
        self.least_snr_db = min(stage.least_snr_db for stage in self._pipeline.stages)
        return [stage.session for stage in self._pipeline.stages]

    async def measure(self, number: int) -> Mapping[str, float]:
        sample = self._samples[number % len(self._samples)]
        request = await (await self._pipeline.start(sample)).finish()
        busy = {f"{it.name}.busy_s": it.seconds(State.BUSY) for it in request.traces if it.calls}
        return chain_timings(request) | busy

    async def outputs(self) -> Outputs:
        request = await (await self._pipeline.start(self._samples[0])).finish()
        return {
            f"{name} of {stage.name}" + (f", part {number}" if number > 1 else ""): output
            for stage, trace in zip(request.stages, request.traces, strict=True)
            for number, call in enumerate(trace.calls, 1)
            for name, output in stage.comparable(call).items()
        }

    def remarks(self, verdicts: Mapping[str, str]) -> Iterator[str]:
        chain = {verdicts[name] for name in verdicts.keys() - self.explaining}
        if "regressed" in chain:
            outcome = "the chain got slower"
        elif "improved" in chain:
            return
        elif "inconclusive" in chain:
            outcome = "the chain was not shown to get faster"
        else:
            outcome = "the chain did not"
        for metric, stage in self._stage_of.items():
            if verdicts[metric] == "improved":
                yield f'Stage "{stage}" got faster, but {outcome}.'
