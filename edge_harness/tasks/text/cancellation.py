"""Cancel a long request midway, and watch what the backend really does."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from ...errors import Unverified, WorkerError
from ...sessions.activity import ActivityUnreadable
from ...sessions.session import Observable
from ...sessions.stream import TokenStream
from ...sessions.text import TextEngine
from .activity_watch import OTHER_CLIENT, POLL_S, QUIET_CORES, QUIET_S, ActivityWatch

_SMALL_REQUEST_TOKENS = 16
_MOST_TOKENS, _FEWEST_TOKENS = 4096, 64
_NEIGHBOUR_S = 1.0
_PACING_S = 0.05
_QUIET_TOKENS = 4
_ROOM_FOR_A_TEMPLATE = 64


@dataclass(frozen=True)
class Companion:
    """Another request, which the cancel must not harm."""

    asked_tokens: int
    tokens: int
    finish_reason: str

    @property
    def is_whole(self) -> bool:
        return self.tokens == self.asked_tokens and self.finish_reason == "length"


@dataclass(frozen=True)
class Cancellation:
    asked_tokens: int
    delivered_tokens: int
    dropped_tokens: int
    late_tokens: int
    """Tokens that reached the consumer after the cancel, or left the backend after its stop."""
    stop_s: float | None
    """From the cancel until the request was seen out of the scheduler, with its slot free."""
    generated_tokens: int
    """All that the backend generated for the request, by its own running total."""
    generated_after_stop: int
    idle_cores: float | None
    """The worker's CPU use once it had no request left. None if the backend does not report it."""
    neighbour: Companion
    next_request: Companion
    kv_left_in_use: float | None = None
    """The share of a pooled KV cache that did not come back."""

    @property
    def stopped_short(self) -> bool:
        return self.generated_tokens < self.asked_tokens and self.generated_after_stop <= 0

    @property
    def went_idle(self) -> bool:
        return self.idle_cores is None or self.idle_cores <= QUIET_CORES

    def __str__(self) -> str:
        stop = "no stop seen" if self.stop_s is None else f"stopped in {self.stop_s * 1000:.0f} ms"
        return f"{stop}, at token {self.generated_tokens} of {self.asked_tokens}"


async def cancel_midway(engine: TextEngine, after_events: int) -> Cancellation:
    try:
        return await _cancel(engine, await ActivityWatch.start(engine), after_events)
    except ActivityUnreadable as error:
        raise Unverified(f"Only a server's metrics can show that it stopped. {error}") from None


async def _cancel(engine: TextEngine, watch: ActivityWatch, after_events: int) -> Cancellation:
    prompt, asked = _long_request(engine)
    victim = await watch.submit(prompt, asked)
    await _read_events(victim, after_events)
    await watch.until_shown()
    pace = await _pace_of(victim, engine.observes(Observable.TOKEN_TIMES))
    # The neighbour must outlast the cancel. A shared counter may add its steps to the victim's.
    most = asked // 4 if watch.is_shared else asked
    beside = await watch.submit(
        prompt, min(most, max(_SMALL_REQUEST_TOKENS, int(_NEIGHBOUR_S * pace)))
    )
    is_queued = (await watch.until_shown()).waiting and watch.is_shared
    if engine.max_num_seqs != 1:  # With one slot, the neighbour waits in the queue instead.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(
                _read_events(beside, 1), QUIET_S if is_queued else watch.timeout_s
            )
    counters_are_live = (await watch.read()).work_since(watch.before) > 0
    for stream in (victim, beside):
        if stream.has_ended:
            await stream.finish()  # Raises if the request failed.
            raise Unverified(
                "A request ended before the cancel, so there was nothing to observe. "
                "If the model is very fast, raise --max-model-len."
            )

    deadline = (cancelled_at := time.monotonic()) + watch.timeout_s
    await victim.cancel()
    at_stop, gone_at = await watch.until_alone(beside, deadline), time.monotonic()
    neighbour = await _complete(beside)
    pace = victim.usage.decode_tok_s or pace
    quiet_s = min(max(QUIET_S, _QUIET_TOKENS / pace if pace else 0), watch.timeout_s)
    last, after_stop, moved_at = await watch.until_still(quiet_s, deadline)
    stop_s = max(gone_at, moved_at) - cancelled_at if at_stop and not last.requests else None
    if stop_s is None and last.is_lazy and not after_stop:
        raise Unverified("This server's gauges can stay stale for 30 s. Raise --cancel-timeout.")

    counted = (last.gain_since(watch.before, "generated") or 0) - neighbour.tokens
    generated = max(counted, last.gain_since(watch.before, "steps") or 0)
    if not counters_are_live:  # Then only the clock can tell.
        generated = max(generated, victim.usage.completion_tokens + int(pace * (stop_s or 0)))
    if at_stop and at_stop.running_tokens is not None:
        by_neighbour = neighbour.tokens - at_stop.running_tokens if at_stop.requests else 0
        after_stop = max(after_stop, last.work_since(at_stop) - by_neighbour)
    next_tokens = _SMALL_REQUEST_TOKENS
    if watch.is_shared:
        # A request that came and went between two readings shows only in the counters.
        prompts = _prefilled(victim, beside) + _prefilled(beside, victim)
        if (last.gain_since(watch.before, "prompt_tokens") or 0) > prompts:
            raise Unverified(OTHER_CLIENT)
        if stop_s is not None and generated < asked:
            ours = victim.usage.completion_tokens + after_events + 2 * pace * stop_s
            if last.prompt_tokens is None and not after_stop and counted > ours:
                raise Unverified(OTHER_CLIENT)
            # A server may cap every answer, which looks like a stop. A longer request shows it.
            next_tokens = max(next_tokens, generated + 1)
    idle_cores = await watch.idle_cores()
    following = await _complete(await watch.submit(prompt, next_tokens))
    is_capped = watch.is_shared and following.finish_reason == "length" and not following.is_whole
    return Cancellation(
        asked_tokens=following.tokens if is_capped else asked,
        delivered_tokens=len(victim.events),
        dropped_tokens=victim.dropped_tokens,
        late_tokens=victim.late_tokens + len([event async for event in victim]),
        stop_s=stop_s,
        generated_tokens=generated,
        generated_after_stop=after_stop,
        idle_cores=idle_cores,
        neighbour=neighbour,
        next_request=following,
        kv_left_in_use=last.kv_usage and max(0, last.kv_usage - (watch.before.kv_usage or 0)),
    )


def _long_request(engine: TextEngine) -> tuple[list[int], int]:
    """Return a short prompt, and the number of tokens that fill the rest of the context."""
    prompt = engine.tokenizer.encode("Counting: 1, 2, 3,")
    asked = min(_MOST_TOKENS, engine.max_model_len - len(prompt))
    if asked < _FEWEST_TOKENS:
        raise Unverified("The context is too short to cancel in. Raise --max-model-len.")
    if not engine.tokenizer.is_exact:
        asked = max(asked - _ROOM_FOR_A_TEMPLATE, asked // 2)
    return prompt, asked


async def _read_events(stream: TokenStream, events: int) -> None:
    async for event in stream:
        if event.index + 1 == events:
            return


async def _pace_of(stream: TokenStream, has_exact_times: bool) -> float:
    """Return its tokens a second so far. A server's first tokens can arrive all at once."""
    while True:
        times = stream.token_times or [0.0]
        span_s = times[-1] - times[0]
        if has_exact_times or stream.has_ended or span_s > _PACING_S:
            return sum(at > times[0] for at in times) / span_s if span_s else 0
        await asyncio.sleep(POLL_S)


async def _complete(stream: TokenStream) -> Companion:
    try:
        reason = (await stream.finish()).usage.finish_reason
    except WorkerError as error:
        if not stream.has_ended:  # The worker itself is gone.
            raise
        reason = f"error: {error}"
    return Companion(stream.max_tokens, stream.usage.completion_tokens, reason)


def _prefilled(stream: TokenStream, twin: TokenStream) -> int:
    """Return its prompt tokens. A cancelled request has no count, but its twin had that prompt."""
    return stream.prefilled_tokens or twin.usage.prompt_tokens or _ROOM_FOR_A_TEMPLATE
