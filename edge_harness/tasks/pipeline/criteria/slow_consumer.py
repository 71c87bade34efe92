"""Stop reading a long answer, and observe whether the stages stop producing it."""

import asyncio
import time
from dataclasses import dataclass, field

from ....worker.wire.tensors import Tensors
from ...text.activity_watch import POLL_S, QUIET_S
from ..running.model import Pipeline
from ..running.request import Request
from ..running.stages import Stage, TextStage
from ..running.trace import StageTrace, State

_MOST_AHEAD = 3  # A full queue, and the piece that waits for room.
_LATE_TOKENS = 2  # The step that was running when the pause arrived may finish.


@dataclass
class SlowConsumer:
    """The evidence that a consumer who does not read holds the stages back."""

    held: list[str] = field(default_factory=list)
    """The stages that were seen to wait for room in their queue."""
    cannot_pause: list[str] = field(default_factory=list)
    """The stages whose runtime generates up to its limit of tokens, whatever the consumer does."""
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"a slow consumer held back {' and '.join(self.held)}"] if self.held else []
        lines += [f"the runtime of {name} cannot be paused" for name in self.cannot_pause]
        return (
            "; ".join(lines) or "the output is too short for a slow consumer to hold a stage back"
        )


async def read_slowly(pipeline: Pipeline, sample: Tensors) -> tuple[SlowConsumer, Request]:
    """Return the evidence, and the cancelled request, whose text went on after a pause."""
    seen = SlowConsumer()
    async with await pipeline.start(sample, at_length=True) as request:
        stages = list(enumerate(zip(request.stages, request.traces, strict=True)))
        while not (request.has_ended or _is_at_rest(request) or _runs_ahead(request)):
            await asyncio.sleep(POLL_S)
        for index, (stage, trace) in stages:
            if (ahead := request.ahead(index)) > _MOST_AHEAD:
                seen.faults.append(f'Stage "{stage.name}" made {ahead} pieces that nobody read.')
            elif trace.state is State.HELD:
                await _observe_held(seen, stage, trace)
        await _resume(request, [trace for trace in request.traces if trace.state is State.HELD])
    return seen, request


def _is_at_rest(request: Request) -> bool:
    """Return whether no stage can go on. A stage that waits could still get input."""
    return all(trace.state in (State.HELD, State.DONE) for trace in request.traces)


def _runs_ahead(request: Request) -> bool:
    return request.ahead(-1) > _MOST_AHEAD


async def _observe_held(seen: SlowConsumer, stage: Stage, trace: StageTrace) -> None:
    """Only a language model computes on its own. Other models compute a piece on request."""
    if isinstance(stage, TextStage) and (stream := trace.calls[-1].stream):
        if not stage.route.spec.backend.pauses_streams:
            seen.cannot_pause.append(stage.name)
            return
        with stage.named_in_errors():
            before = (await stage.session.activity()).generated or 0
            if stream.has_ended:
                return
            # A slow model needs more than a moment to show that it goes on.
            times = stream.token_times
            token_s = (times[-1] - times[0]) / max(1, len(times) - 1)
            until, late = time.monotonic() + QUIET_S + 3 * _LATE_TOKENS * token_s, 0
            while late <= _LATE_TOKENS and time.monotonic() < until:
                await asyncio.sleep(QUIET_S)
                late = ((await stage.session.activity()).generated or 0) - before
        if late > _LATE_TOKENS:
            seen.faults.append(
                f'Stage "{stage.name}" generated {late} more tokens while its queue was full.'
            )
            return
    seen.held.append(stage.name)


async def _resume(request: Request, held: list[StageTrace]) -> None:
    """Read until each stage that was held back has made another piece. A stuck worker times out."""
    made = [len(trace.outputs) for trace in held]
    async for _ in request:
        pairs = zip(held, made, strict=True)
        if all(trace.state is State.DONE or len(trace.outputs) > old for trace, old in pairs):
            return
