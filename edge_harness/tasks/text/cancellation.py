"""Cancel a long request midway, and watch what the backend really does."""

import asyncio
import time

from ...backends.server.session import ServerEngine
from ...errors import Unverified
from ...sessions.stream import TokenStream
from ...sessions.text import Engine, TextEngine
from ...worker.wire.calls import SchedulerStatus
from .cancel_report import (
    QUIET_CORES,
    QUIET_S,
    SMALL_REQUEST_TOKENS,
    Cancellation,
    complete,
    long_request,
    neighbour_tokens,
    read_events,
)
from .server_cancellation import cancel_on_server

_POLL_S = 0.01


async def cancel_midway(engine: Engine, after_events: int) -> Cancellation:
    if isinstance(engine, ServerEngine):
        return await cancel_on_server(engine, after_events)
    prompt, asked = long_request(engine)
    before = await engine.status()

    victim = await engine.submit(prompt, max_tokens=asked, ignore_eos=True)
    await read_events(victim, after_events)
    beside_tokens = min(asked, neighbour_tokens(_pace_of(victim)))
    beside = await engine.submit(prompt, max_tokens=beside_tokens, ignore_eos=True)
    if engine.workload.max_num_seqs > 1:  # With one slot, it waits in the queue instead.
        await read_events(beside, 1)
    in_flight = await engine.status()
    if not (in_flight.holds(victim.id) and in_flight.holds(beside.id)):
        await engine.cancel_unfinished()
        raise Unverified(
            "A request ended before the cancel, so there was nothing to observe. "
            "If the model is very fast, raise --max-model-len."
        )

    deadline = (cancelled_at := time.monotonic()) + engine.plan.route.settings.cancel_timeout
    await victim.cancel()
    stopped = await _watch_stop(engine, victim, deadline)
    stop_s = time.monotonic() - cancelled_at if stopped else None

    neighbour = await complete(beside, beside_tokens)
    idle_cores = await _watch_idle(engine)
    after = await engine.status()
    generated = after.generated - before.generated - neighbour.tokens
    at_stop = generated
    if stopped:
        by_neighbour = stopped.running.get(str(beside.id), 0)
        by_neighbour = by_neighbour if stopped.holds(beside.id) else neighbour.tokens
        at_stop = stopped.generated - before.generated - by_neighbour

    following = await engine.submit(prompt, max_tokens=SMALL_REQUEST_TOKENS, ignore_eos=True)
    next_request = await complete(following, SMALL_REQUEST_TOKENS)
    leaked = len([event async for event in victim])

    return Cancellation(
        asked_tokens=asked,
        delivered_tokens=len(victim.events),
        dropped_tokens=victim.dropped_tokens,
        late_tokens=victim.late_tokens + leaked,
        stop_s=stop_s,
        generated_tokens=generated,
        generated_after_stop=generated - at_stop,
        idle_cores=idle_cores,
        neighbour=neighbour,
        next_request=next_request,
        kv_left_in_use=after.kv_usage and max(0, after.kv_usage - (before.kv_usage or 0)),
    )


def _pace_of(stream: TokenStream) -> float:
    """Its events a second, so far."""
    times = [event.time_s for event in stream.events]
    elapsed_s = times[-1] - times[0] if times else 0
    return (len(times) - 1) / elapsed_s if elapsed_s > 0 else 0


async def _watch_stop(
    engine: TextEngine, victim: TokenStream, deadline: float
) -> SchedulerStatus | None:
    """The first status in which the request is gone and every slot is accounted for."""
    while time.monotonic() < deadline:
        status = await engine.status()
        slots = status.free_slots + len(status.running)
        if not status.holds(victim.id) and slots == engine.workload.max_num_seqs:
            return status if time.monotonic() < deadline else None
        await asyncio.sleep(_POLL_S)
    return None


async def _watch_idle(engine: TextEngine) -> float:
    """Counters are the backend's own word. The OS's count of its CPU time is not."""
    deadline = time.monotonic() + engine.plan.route.settings.cancel_timeout
    while True:
        started, used_s = time.monotonic(), (await engine.status()).cpu_s
        await asyncio.sleep(QUIET_S)
        cores = ((await engine.status()).cpu_s - used_s) / (time.monotonic() - started)
        if cores <= QUIET_CORES or time.monotonic() > deadline:
            return cores
