"""Hang up on a server midway, and watch its own gauges and counters."""

import asyncio
import logging
import time

from ...backends.server.http import ServerError
from ...backends.server.metrics import MetricsUnreadable, ServerLoad, UnknownMetrics
from ...backends.server.session import ServerEngine
from ...backends.server.streaming.stream import ServerStream
from ...backends.server.streaming.timing import arrivals, decode_rate
from ...errors import Unverified
from .cancel_report import (
    QUIET_S,
    SMALL_REQUEST_TOKENS,
    Cancellation,
    Companion,
    complete,
    long_request,
    neighbour_tokens,
    read_events,
)

log = logging.getLogger(__name__)

_POLL_S = 0.02
_PACING_S = 0.05
_IDLE_TIMEOUTS = 12
"""How many of --cancel-timeout the server is given to fall idle."""
_QUIET_TOKENS = 4
_ROOM_FOR_A_TEMPLATE = 64
_STRANGER = "Someone else used the server meanwhile. Run this again when it is quiet."


async def cancel_on_server(engine: ServerEngine, after_events: int) -> Cancellation:
    try:
        watch = _Watch(engine, await _wait_for_idle(engine))
        return await _cancel(engine, watch, after_events)
    except (MetricsUnreadable, UnknownMetrics) as error:
        raise Unverified(f"Only a server's metrics can show that it stopped. {error}") from None
    finally:
        await engine.cancel_unfinished()


class _Watch:
    """Reads the server's load, and gives up if any of it is not ours."""

    def __init__(self, engine: ServerEngine, before: ServerLoad) -> None:
        self._engine, self.before = engine, before
        self.most_requests = 1
        """Ours that the gauges may hold. A request that has left them never comes back."""
        self.timeout_s = engine.plan.route.settings.cancel_timeout

    async def read(self) -> ServerLoad:
        in_flight = self._engine.traffic.in_flight
        load = await self._engine.metrics.read()
        if load.fell_since(self.before):
            raise Unverified("The server's counters fell, as they do when it restarts.")
        if load.requests > self.most_requests:
            raise Unverified(_STRANGER)
        self.most_requests = max(load.requests, in_flight)
        return load

    def check_prompts(self, load: ServerLoad, most_tokens: int) -> None:
        """A request that came and went between two readings shows only here."""
        if (load.gain_since(self.before, "prompt_tokens") or 0) > most_tokens:
            raise Unverified(_STRANGER)

    async def until_shown(self, *streams: ServerStream) -> ServerLoad:
        deadline = time.monotonic() + self.timeout_s
        while (load := await self.read()).requests < len(streams):
            if any(stream.has_ended for stream in streams):
                break
            if time.monotonic() > deadline:
                raise Unverified(
                    f"The gauges of {self._engine.metrics.address} did not show our requests, so "
                    "they cannot show a stop. Check --metrics-url, or raise --cancel-timeout."
                )
            await asyncio.sleep(_POLL_S)
        return load

    async def until_gone(self, beside: ServerStream, deadline: float) -> float | None:
        """When the gauges were first seen to hold no request but the neighbour."""
        while True:
            load, now = await self.read(), time.monotonic()
            if now > deadline:
                return None
            if load.requests <= (not beside.has_ended):
                return now
            await asyncio.sleep(_POLL_S)

    async def until_still(self, quiet_s: float, deadline: float) -> tuple[ServerLoad, int, float]:
        """The last reading, the work just before it, and when work was last seen (0 if never)."""
        load, moved_at = await self.read(), 0.0
        while True:
            await asyncio.sleep(quiet_s)
            earlier, load = load, await self.read()
            if moved := _work(load, earlier):
                moved_at = time.monotonic()
            if not (moved or load.requests) or time.monotonic() > deadline:
                return load, moved, moved_at


async def _cancel(engine: ServerEngine, watch: _Watch, after_events: int) -> Cancellation:
    prompt, asked = long_request(engine)
    if not engine.tokenizer.is_exact:
        asked = max(asked - _ROOM_FOR_A_TEMPLATE, asked // 2)
    victim = await engine.submit(prompt, max_tokens=asked, ignore_eos=True)
    await read_events(victim, after_events)
    await watch.until_shown(victim)
    beside_tokens = min(asked // 4, neighbour_tokens(await _pace_of(victim)))
    beside = await engine.submit(prompt, max_tokens=beside_tokens, ignore_eos=True)
    watch.most_requests += 1
    both = await watch.until_shown(victim, beside)
    await _until_started(watch, beside, both)
    for stream in (victim, beside):
        if stream.has_ended:
            await stream.finish()  # Raises if it failed.
            raise Unverified("A request ended before the cancel, so there was nothing to observe.")

    deadline = (cancelled_at := time.monotonic()) + watch.timeout_s
    await victim.cancel()
    gone_at = await watch.until_gone(beside, deadline)
    neighbour = await _complete(beside, beside_tokens)
    pace = victim.usage.decode_tok_s or await _pace_of(victim)
    quiet_s = min(max(QUIET_S, _QUIET_TOKENS / pace if pace else 0), watch.timeout_s)
    last, still_moving, moved_at = await watch.until_still(quiet_s, deadline)

    watch.check_prompts(last, _prompt_tokens(victim, beside) + _prompt_tokens(beside, victim))
    gone_at = None if last.requests else gone_at
    stop_s = None if gone_at is None else max(gone_at, moved_at) - cancelled_at
    if gone_at is None and last.family == "sglang" and not still_moving:
        raise Unverified("SGLang's gauges can stay stale for 30 s. Raise --cancel-timeout.")
    counted = (last.gain_since(watch.before, "generated") or 0) - neighbour.tokens
    if last.prompt_tokens is None and stop_s is not None and not still_moving:
        ours = victim.usage.completion_tokens + after_events + 2 * pace * stop_s
        if ours < counted < asked:
            raise Unverified(_STRANGER)
    generated = max(counted, last.gain_since(watch.before, "steps") or 0)
    if not _work(both, watch.before):  # No counter is live, so only the clock can tell.
        generated = max(generated, victim.usage.completion_tokens + int(pace * (stop_s or 0)))

    # A server may cap every answer. Then the request's end is that cap, and this one finds it.
    seems_stopped = stop_s is not None and generated < asked
    next_tokens = max(SMALL_REQUEST_TOKENS, generated + 1 if seems_stopped else 0)
    following = await engine.submit(prompt, max_tokens=next_tokens, ignore_eos=True)
    next_request = await _complete(following, next_tokens)
    is_capped = next_request.finish_reason == "length" and not next_request.is_whole
    return Cancellation(
        asked_tokens=next_request.tokens if is_capped else asked,
        delivered_tokens=len(victim.events),
        dropped_tokens=victim.dropped_tokens,
        late_tokens=len([event async for event in victim]),
        stop_s=stop_s,
        generated_tokens=generated,
        generated_after_stop=still_moving,
        idle_cores=None,
        neighbour=neighbour,
        next_request=next_request,
    )


async def _wait_for_idle(engine: ServerEngine) -> ServerLoad:
    patience_s = _IDLE_TIMEOUTS * engine.plan.route.settings.cancel_timeout
    deadline, load, announced = time.monotonic() + patience_s, await engine.metrics.read(), False
    while True:
        await asyncio.sleep(QUIET_S)
        earlier, load = load, await engine.metrics.read()
        if load == earlier and not load.requests:
            return load
        if time.monotonic() > deadline:
            raise Unverified(
                f"The server was busy for {patience_s:g} s ({load.running} running, "
                f"{load.waiting} waiting). Run this again when it is quiet."
            )
        if load.requests and not announced:
            log.info("Waiting for the server to fall idle: it has %d requests", load.requests)
            announced = True


async def _pace_of(stream: ServerStream) -> float:
    """Its first events can come all at once, so this waits for a few more."""
    while True:
        came = arrivals(stream.transcript.pieces, None)
        if stream.has_ended or (came and came[-1][0] - came[0][0] > _PACING_S):
            return decode_rate(came) or 0
        await asyncio.sleep(_POLL_S)


async def _until_started(watch: _Watch, beside: ServerStream, load: ServerLoad) -> None:
    """With one slot, the neighbour stays in the queue instead."""
    deadline = time.monotonic() + watch.timeout_s
    queued_until = time.monotonic() + QUIET_S
    while not (beside.transcript.live_tokens or beside.has_ended):
        if time.monotonic() > (queued_until if load.waiting else deadline):
            return
        await asyncio.sleep(_POLL_S)
        load = await watch.read()


async def _complete(stream: ServerStream, asked_tokens: int) -> Companion:
    try:
        return await complete(stream, asked_tokens)
    except ServerError:
        return Companion(asked_tokens, stream.usage.completion_tokens, f"error: {stream.failure}")


def _prompt_tokens(stream: ServerStream, twin: ServerStream) -> int:
    """A cancelled request has no usage, but its twin had the same prompt."""
    said = stream.transcript
    known = (said.evaluated_prompt_tokens, said.usage.prompt_tokens, twin.usage.prompt_tokens)
    return next(filter(None, known), _ROOM_FOR_A_TEMPLATE)


def _work(load: ServerLoad, earlier: ServerLoad) -> int:
    return max(load.gain_since(earlier, counter) or 0 for counter in ("generated", "steps"))
