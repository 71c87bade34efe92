"""Cancel a request in each stage's work, and kill a stage. Observe what all stages do then."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from ....errors import Unverified, WorkerError
from ....machine.osfiles import Unreadable
from ....machine.processes import ProcessTree
from ....sessions.activity import Activity
from ....sessions.session import Observable
from ....sessions.stream import TokenStream
from ...text.activity_watch import QUIET_CORES, QUIET_S
from ...text.cancellation import cancel_midway
from ..running.model import Pipeline
from ..running.request import PipelineRequest
from ..running.stages import Stage, TextStage
from ..running.trace import State
from .answers import difference

_TOLERATED_TOKENS = 32  # A runtime can need a few steps to see a cancel.


@dataclass
class Cancellations:
    """The evidence of the cancellation criterion for a pipeline."""

    stop_s: dict[str, float] = field(default_factory=dict)
    """The time until all stages had stopped, by the stage that was working at the cancel."""
    still_working: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)
    """How the request after a cancel differed from the same request before any cancel."""
    killed: str | None = None
    after_the_kill: list[str] = field(default_factory=list)
    """What was wrong after that stage was killed."""
    unverified: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        stops = ", ".join(f"{it:.3f} s during {name}" for name, it in self.stop_s.items())
        lines = [f"a cancel returned in {stops}"] if stops else []
        if self.killed and not self.after_the_kill:
            lines.append(f"when {self.killed} was killed, it was named and the rest shut down")
        return "\n".join(lines)


async def cancel_in_each_stage(
    pipeline: Pipeline, answered: list[PipelineRequest]
) -> tuple[Cancellations, list[PipelineRequest]]:
    """Cancel the slowest of the answered requests, and repeat the quickest after each cancel.

    Return the evidence and the repeated requests.
    """
    by_latency = sorted(answered, key=lambda request: request.arrivals[-1][0])
    following, cancelled = by_latency[0], by_latency[-1]
    seen, repeats = Cancellations(), list[PipelineRequest]()
    for index, stage in enumerate(pipeline.stages):
        if isinstance(stage, TextStage) and not stage.observes(Observable.SLOTS):
            await _cancel_on_a_server(seen, stage)
            if seen.still_working:
                return seen, repeats
        # Aim at the first third of the stage's first call. If it is over by then, cancel at once.
        trace = cancelled.traces[index]
        for delay_s in (trace.seconds(State.BUSY) / len(trace.calls) / 3, 0):
            if await _cancel_during(seen, pipeline, cancelled, index, delay_s):
                break
        else:
            seen.unverified.append(f'Stage "{stage.name}" was never at work when it was cancelled.')
        if seen.still_working:
            return seen, repeats
        repeats.append(await (await pipeline.start(following.sample)).finish())
        if leak := _first_difference(repeats[-1], following):
            seen.leaks.append(f'After a cancel during "{stage.name}", {leak}.')
    await _kill_a_stage(seen, pipeline, cancelled)
    return seen, repeats


async def _cancel_on_a_server(seen: Cancellations, stage: TextStage) -> None:
    """Cancel as the criterion of a text model does. In the chain, a short answer can just end."""
    try:
        with stage.named_in_errors():
            alone = await cancel_midway(stage.session, after_events=8)
    except Unverified as error:
        seen.unverified.append(str(error))
    else:
        if alone.stop_s is None or not alone.stopped_short:
            seen.still_working.append(f'Stage "{stage.name}" went on after a cancel: {alone}.')


async def _cancel_during(
    seen: Cancellations, pipeline: Pipeline, earlier: PipelineRequest, index: int, delay_s: float
) -> bool:
    """Return whether the stage was at work when the request was cancelled."""
    async with await pipeline.start(earlier.sample, at_length=True) as request:
        reading = asyncio.create_task(_read(request))
        await request.until_started(index)
        if delay_s:
            await asyncio.sleep(delay_s)
        was_busy, cancelled = request.traces[index].state is State.BUSY, time.monotonic()
        stopping, streams = asyncio.create_task(request.stop()), _counted_streams(request)
        while not stopping.done() and not all(it.epoch or it.has_ended for it in streams.values()):
            await asyncio.sleep(0)
        # Each runtime has been sent its cancel by now, so later tokens cannot be blamed on a delay.
        at_cancel = {stage: await _generated(stage) for stage in streams}
        await stopping
        stop_s = time.monotonic() - cancelled
        await reading
    await _observe_idle(seen, pipeline)
    for stage, stream in streams.items():
        late = await _generated(stage) - at_cancel[stage]
        if late > _TOLERATED_TOKENS or stream.late_tokens:
            seen.still_working.append(
                f'Stage "{stage.name}" generated {max(late, stream.late_tokens)} more tokens after '
                "the cancel."
            )
    if was_busy:
        seen.stop_s[pipeline.stages[index].name] = stop_s
    return was_busy


def _counted_streams(request: PipelineRequest) -> dict[TextStage, TokenStream]:
    """Return the request's token streams from the runtimes that count their tokens exactly."""
    return {
        stage: call.stream
        for stage, trace in zip(request.stages, request.traces, strict=True)
        for call in trace.calls
        if call.stream and isinstance(stage, TextStage) and stage.observes(Observable.SLOTS)
    }


async def _read(request: PipelineRequest) -> None:
    with suppress(Exception):  # The request raises the same error to the task that started it.
        async for _ in request:
            pass


async def _generated(stage: TextStage) -> int:
    return (await _activity(stage)).generated or 0


async def _activity(stage: Stage) -> Activity:
    """Only a language model has requests of its own. Other models work only during a call."""
    if not isinstance(stage, TextStage):
        return Activity(running=0, waiting=0)
    with stage.named_in_errors():
        return await stage.session.activity()


async def _observe_idle(seen: Cancellations, pipeline: Pipeline) -> None:
    """Wait up to each stage's --cancel-timeout for it to have no request and to use no CPU."""
    ours = [stage for stage in pipeline.stages if stage.is_ours]  # A server has other clients.
    for stage, work in zip(ours, await asyncio.gather(*map(_work_left, ours)), strict=True):
        if work:
            seen.still_working.append(f'After the cancel, stage "{stage.name}" {work}.')


async def _work_left(stage: Stage) -> str | None:
    processes = _processes_of([stage])
    deadline = time.monotonic() + stage.route.settings.cancel_timeout
    while True:
        before, started = await _activity(stage), time.monotonic()
        processes.take_cpu_s()
        await asyncio.sleep(QUIET_S)
        cores = processes.take_cpu_s() / (time.monotonic() - started)
        now = await _activity(stage)
        work = f"uses {cores:.1f} cores" if cores > QUIET_CORES else None
        work = "still has a request" if now.requests else work
        work = "still generates tokens" if now.work_since(before) else work
        if not work or time.monotonic() > deadline:
            return work


def _processes_of(stages: list[Stage]) -> ProcessTree:
    """Return the stages' processes. WSL cannot see those of Windows."""
    roots: set[int] = set()
    for stage in stages:
        with suppress(Unreadable):
            roots |= stage.session.process_ids()
    return ProcessTree(roots)


def _first_difference(request: PipelineRequest, expected: PipelineRequest) -> str | None:
    for stage, ours, theirs in zip(request.stages, request.traces, expected.traces, strict=True):
        if len(ours.calls) != len(theirs.calls):
            counts = f"{len(ours.calls)} inputs, not {len(theirs.calls)}"
            return f'stage "{stage.name}" got {counts}'
        for call, other in zip(ours.calls, theirs.calls, strict=True):
            if found := difference(stage, call, other):
                # A cached prefix changes such a backend's rounding. Parity checks this answer.
                if isinstance(stage, TextStage) and stage.route.spec.backend.batches_requests:
                    return None
                return f'stage "{stage.name}" gave another answer to the next request: {found}'
    if len(request.arrivals) != len(expected.arrivals) and request.stages[-1].task.gives != "text":
        return f"the next request gave {len(request.arrivals)} pieces, not {len(expected.arrivals)}"
    return None


async def _kill_a_stage(seen: Cancellations, pipeline: Pipeline, earlier: PipelineRequest) -> None:
    """Kill the last stage that the harness started, while a request is on its way to it."""
    if not (ours := [stage for stage in pipeline.stages if stage.is_ours]):
        return
    victim, processes = ours[-1], _processes_of(ours)
    seen.killed = victim.name
    request = await pipeline.start(earlier.sample, at_length=True)
    await victim.kill()
    try:
        await request.finish()
        await pipeline.start(earlier.sample)  # The request can have ended before the kill.
    except WorkerError as error:
        if f'Stage "{victim.name}"' not in str(error):
            seen.after_the_kill.append(f"the error does not name it: {error}")
    else:
        seen.after_the_kill.append("the pipeline reported no error")
    if left := processes.living():
        seen.after_the_kill.append(f"{len(left)} of the stages' processes went on running")
