"""Stop reading a long answer, and observe whether the stages stop producing it."""

import asyncio
import time
from dataclasses import dataclass, field

from ....sessions.stream import TokenStream
from ....worker.wire.tensors import Tensors
from ...text.activity_watch import POLL_S, QUIET_S
from ..running.model import Pipeline
from ..running.request import PipelineRequest
from ..running.stages import TextStage
from ..running.trace import State

_MOST_AHEAD = 3  # A full queue, and the piece that waits for room.
_LATE_TOKENS = 2  # The step that was running when the pause arrived may finish.


@dataclass
class SlowConsumer:
    """The evidence that a consumer who does not read holds the stages back."""

    held: list[str] = field(default_factory=list)
    """The stages that were seen to wait for room in their queue."""
    cannot_pause: list[str] = field(default_factory=list)
    """The stages whose runtime cannot be paused, so that a slow consumer does not stop them."""
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"a slow consumer held back {' and '.join(self.held)}"] if self.held else []
        lines += [f"the runtime of {name} cannot be paused" for name in self.cannot_pause]
        return (
            "; ".join(lines) or "the output is too short for a slow consumer to hold a stage back"
        )


async def read_slowly(pipeline: Pipeline, sample: Tensors) -> tuple[SlowConsumer, PipelineRequest]:
    """Return the evidence, and the cancelled request, whose text went on after a pause."""
    seen = SlowConsumer()
    async with await pipeline.start(sample, at_length=True) as request:
        while not (request.has_ended or _is_at_rest(request) or request.ahead(-1) > _MOST_AHEAD):
            await asyncio.sleep(POLL_S)
        paused: dict[TokenStream, int] = {}
        for index, (stage, trace) in enumerate(zip(request.stages, request.traces, strict=True)):
            stream = trace.calls[-1].stream if trace.calls else None
            if (ahead := request.ahead(index)) > _MOST_AHEAD:
                seen.faults.append(f'Stage "{stage.name}" made {ahead} pieces that nobody read.')
            elif stream and not stage.route.spec.backend.pauses_streams:
                seen.cannot_pause.append(stage.name)
            elif trace.state is State.HELD and stream and isinstance(stage, TextStage):
                with stage.named_in_errors():
                    paused[stream] = await _observe_pause(seen, stage, stream)
            elif trace.state is State.HELD:  # Such a model computes a piece only on request.
                seen.held.append(stage.name)
        if paused and not seen.faults:
            await _read_past_the_pause(request, paused)
    return seen, request


def _is_at_rest(request: PipelineRequest) -> bool:
    """Return whether no stage can go on. A stage that waits could still get input."""
    return all(trace.state in (State.HELD, State.DONE) for trace in request.traces)


async def _observe_pause(seen: SlowConsumer, stage: TextStage, stream: TokenStream) -> int:
    """Watch the runtime's own count of tokens. Return how many the request had at the pause."""
    before = await stage.session.activity()
    if stream.has_ended:
        return 0
    # A slow model needs more than a moment to show that it goes on.
    times = stream.token_times
    token_s = (times[-1] - times[0]) / max(1, len(times) - 1)
    until, late = time.monotonic() + QUIET_S + 3 * _LATE_TOKENS * token_s, 0
    while late <= _LATE_TOKENS and time.monotonic() < until:
        await asyncio.sleep(QUIET_S)
        late = ((await stage.session.activity()).generated or 0) - (before.generated or 0)
    if late > _LATE_TOKENS:
        fault = f"generated {late} more tokens while its queue was full"
        seen.faults.append(f'Stage "{stage.name}" {fault}.')
    else:
        seen.held.append(stage.name)
    return before.running_tokens or 0


async def _read_past_the_pause(request: PipelineRequest, paused: dict[TokenStream, int]) -> None:
    """Read until there are tokens from after the pause. A runtime that stays paused times out."""
    async for _ in request:
        if all(len(stream.events) > tokens + 2 * _LATE_TOKENS for stream, tokens in paused.items()):
            return
