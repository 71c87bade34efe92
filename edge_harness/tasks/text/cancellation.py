"""Cancel a long request midway, and watch what the backend really does."""

import asyncio
import time
from dataclasses import dataclass

from ...errors import Unverified, WorkerError
from ...sessions.activity import Activity, ActivityUnreadable
from ...sessions.session import Observable
from ...sessions.stream import TokenStream
from ...sessions.text import TextEngine
from .activity_watch import OTHER_CLIENT, POLL_S, QUIET_CORES, QUIET_S, ActivityWatch
from .prompt_set import counting_prompts
from .situations import SHORT_REQUEST_TOKENS, Situation, SituationLog, submit_greedy

_MAX_TOKENS, _MIN_TOKENS = 4096, 64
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
    def is_complete(self) -> bool:
        return self.tokens == self.asked_tokens and self.finish_reason == "length"

    def __str__(self) -> str:
        counts = f"{self.tokens} of {self.asked_tokens} tokens"
        return f'it got {counts}, and its finish reason was "{self.finish_reason}".'


@dataclass(frozen=True)
class Cancellation:
    """The evidence of the cancellation criterion."""

    asked_tokens: int
    delivered_tokens: int
    dropped_tokens: int
    late_tokens: int
    """Tokens that reached the consumer after the cancel, or left the backend after its stop."""
    stop_s: float | None
    """The time from the cancel until the request had left the scheduler and freed its slot."""
    generated_tokens: int
    """All tokens generated for the request, according to the backend's own counters."""
    generated_after_stop: int
    idle_cores: float | None
    """The worker's CPU use with no request left. None if the backend does not report CPU use."""
    neighbour: Companion
    next_request: Companion
    kv_left_in_use: float | None = None
    """The share of a pooled KV cache that was not freed."""
    changed_requests: list[str] | None = None
    """The requests whose tokens differ from the tokens that their prompts gave alone.

    None if the backend batches requests, which changes rounding. Only parity checks those tokens.
    """

    @property
    def stopped_short(self) -> bool:
        return self.generated_tokens < self.asked_tokens and self.generated_after_stop <= 0

    @property
    def went_idle(self) -> bool:
        return self.idle_cores is None or self.idle_cores <= QUIET_CORES

    def __str__(self) -> str:
        stop = "no stop seen" if self.stop_s is None else f"stopped in {self.stop_s * 1000:.0f} ms"
        return f"{stop}, at token {self.generated_tokens} of {self.asked_tokens}"


@dataclass(frozen=True)
class _Requests:
    """The request to cancel and its neighbour, whose prompts have the same length."""

    victim: TokenStream
    neighbour: TokenStream
    tok_s: float
    """The victim's speed before the neighbour started."""
    counters_are_live: bool
    """Whether the backend's counters rise while a request runs, and not only when it ends."""


@dataclass(frozen=True)
class _Stop:
    """What the backend did after the cancel."""

    seconds: float | None
    """The time that the request took to stop. None if no stop was seen."""
    tokens_after: int
    neighbour: Companion
    last: Activity
    """The last reading, taken after the neighbour finished."""


async def cancel_midway(
    engine: TextEngine, after_events: int, log: SituationLog | None = None
) -> Cancellation:
    """Cancel a long request after `after_events` events, and report what the backend did.

    `log` receives the tokens of every request.
    """
    try:
        return await _cancel(engine, after_events, log or SituationLog())
    except ActivityUnreadable as error:
        raise Unverified(f"Only a server's metrics can show that it stopped. {error}") from None


async def _cancel(engine: TextEngine, after_events: int, log: SituationLog) -> Cancellation:
    prompts = prompt, beside, after = counting_prompts(engine.tokenizer)
    asked = _tokens_to_fill(engine, max(map(len, prompts)))
    alone = await _run_alone(engine, log, [beside, after])
    watch = await ActivityWatch.start(engine)
    victim = await watch.submit(prompt, asked)
    async for event in victim:
        if event.index + 1 == after_events:
            break
    requests = await _add_neighbour(engine, watch, victim, beside)
    stop = await _cancel_and_watch(watch, requests)
    generated = _count_generated(watch, requests, stop)
    next_tokens = SHORT_REQUEST_TOKENS
    if watch.is_shared:
        _rule_out_other_clients(watch, requests, stop, after_events)
        if stop.seconds is not None and generated < asked:
            # A server may cap every answer, which looks like a stop. A longer request finds a cap.
            next_tokens = max(next_tokens, generated + 1)
    idle_cores = await watch.idle_cores()
    following = await _complete(next_request := await watch.submit(after, next_tokens))
    log.add(Situation.CANCELLED, victim, prompt)
    log.add(Situation.BESIDE_CANCEL, requests.neighbour, beside)
    log.add(Situation.AFTER_CANCEL, next_request, after)
    companions = {"the request beside the cancel": requests.neighbour, "the next one": next_request}
    is_capped = following.finish_reason == "length" and not following.is_complete
    kv_usage = stop.last.kv_usage
    return Cancellation(
        asked_tokens=following.tokens if watch.is_shared and is_capped else asked,
        delivered_tokens=len(victim.events),
        dropped_tokens=victim.dropped_tokens,
        late_tokens=victim.late_tokens + len([event async for event in victim]),
        stop_s=stop.seconds,
        generated_tokens=generated,
        generated_after_stop=stop.tokens_after,
        idle_cores=idle_cores,
        neighbour=stop.neighbour,
        next_request=following,
        kv_left_in_use=kv_usage and max(0, kv_usage - (watch.before.kv_usage or 0)),
        changed_requests=_changed(companions, alone) if alone else None,
    )


async def _run_alone(
    engine: TextEngine, log: SituationLog, prompts: list[list[int]]
) -> list[TokenStream] | None:
    """Run each prompt with no other request, if the backend must repeat its tokens exactly."""
    if engine.route.spec.backend.batches_requests:
        return None
    streams = []
    for prompt in prompts:
        streams.append(await submit_greedy(engine, prompt))
        await log.finish(Situation.ALONE, streams[-1], prompt)
    return streams


def _changed(companions: dict[str, TokenStream], alone: list[TokenStream]) -> list[str]:
    return [
        name
        for (name, stream), earlier in zip(companions.items(), alone, strict=True)
        if any(
            a.token_id != b.token_id for a, b in zip(stream.events, earlier.events, strict=False)
        )
    ]


async def _add_neighbour(
    engine: TextEngine, watch: ActivityWatch, victim: TokenStream, prompt: list[int]
) -> _Requests:
    """Start a second request that outlasts the cancel. Raise Unverified if either ends early."""
    await watch.until_shown()
    tok_s = await _measure_tok_s(victim, engine.observes(Observable.TOKEN_TIMES))
    # A server's step counter also counts the neighbour's steps, so that neighbour must be short.
    limit = victim.max_tokens // 4 if watch.is_shared else victim.max_tokens
    tokens = min(limit, max(SHORT_REQUEST_TOKENS, int(_NEIGHBOUR_S * tok_s)))
    neighbour = await watch.submit(prompt, tokens)
    await watch.until_shown()
    if engine.max_num_seqs != 1:  # With one slot, the neighbour waits in the queue instead.
        await watch.until_started(neighbour)
    counters_are_live = (await watch.read()).work_since(watch.before) > 0
    for stream in (victim, neighbour):
        if stream.has_ended:
            await stream.finish()  # Raises if the request failed.
            raise Unverified(
                "A request ended before the cancel, so there was nothing to observe. "
                "If the model is very fast, raise --max-model-len."
            )
    return _Requests(victim, neighbour, tok_s, counters_are_live)


async def _cancel_and_watch(watch: ActivityWatch, requests: _Requests) -> _Stop:
    """Cancel the victim, let the neighbour finish, and wait for the backend to stop working."""
    deadline = (cancelled_at := time.monotonic()) + watch.timeout_s
    await requests.victim.cancel()
    at_stop, gone_at = await watch.until_alone(requests.neighbour, deadline), time.monotonic()
    neighbour = await _complete(requests.neighbour)
    tok_s = requests.victim.usage.decode_tok_s or requests.tok_s
    quiet_s = min(max(QUIET_S, _QUIET_TOKENS / tok_s if tok_s else 0), watch.timeout_s)
    last, after_stop, worked_at = await watch.until_still(quiet_s, deadline)
    stop_s = max(gone_at, worked_at) - cancelled_at if at_stop and not last.requests else None
    if stop_s is None and last.is_lazy and not after_stop:
        raise Unverified("This server's gauges can stay stale for 30 s. Raise --cancel-timeout.")
    if at_stop and at_stop.running_tokens is not None:
        by_neighbour = neighbour.tokens - at_stop.running_tokens if at_stop.requests else 0
        after_stop = max(after_stop, last.work_since(at_stop) - by_neighbour)
    return _Stop(stop_s, after_stop, neighbour, last)


def _count_generated(watch: ActivityWatch, requests: _Requests, stop: _Stop) -> int:
    """Return the number of tokens that the backend generated for the victim."""
    counted = (stop.last.gain_since(watch.before, "generated") or 0) - stop.neighbour.tokens
    generated = max(counted, stop.last.gain_since(watch.before, "steps") or 0)
    if requests.counters_are_live:
        return generated
    usage = requests.victim.usage  # Without live counters, estimate from the time to stop.
    tok_s = usage.decode_tok_s or requests.tok_s
    return max(generated, usage.completion_tokens + int(tok_s * (stop.seconds or 0)))


def _rule_out_other_clients(
    watch: ActivityWatch, requests: _Requests, stop: _Stop, after_events: int
) -> None:
    """Raise Unverified if the counters show a request that ran between two gauge readings."""
    victim, neighbour, last = requests.victim, requests.neighbour, stop.last
    # A cancelled request has no prompt count, but the neighbour had a prompt of the same length.
    own_prompt_tokens = sum(
        stream.prefilled_tokens or other.usage.prompt_tokens or _ROOM_FOR_A_TEMPLATE
        for stream, other in ((victim, neighbour), (neighbour, victim))
    )
    if (last.gain_since(watch.before, "prompt_tokens") or 0) > own_prompt_tokens:
        raise Unverified(OTHER_CLIENT)
    if last.prompt_tokens is None and stop.seconds is not None and not stop.tokens_after:
        tok_s = victim.usage.decode_tok_s or requests.tok_s
        plausible = victim.usage.completion_tokens + after_events + 2 * tok_s * stop.seconds
        counted = (last.gain_since(watch.before, "generated") or 0) - stop.neighbour.tokens
        if plausible < counted < victim.max_tokens:
            raise Unverified(OTHER_CLIENT)


def _tokens_to_fill(engine: TextEngine, prompt_tokens: int) -> int:
    """Return the number of tokens that fill the rest of the context."""
    asked = min(_MAX_TOKENS, engine.max_model_len - prompt_tokens)
    if asked < _MIN_TOKENS:
        raise Unverified("The context is too short for this test. Raise --max-model-len.")
    if not engine.tokenizer.is_exact:
        asked = max(asked - _ROOM_FOR_A_TEMPLATE, asked // 2)
    return asked


async def _measure_tok_s(stream: TokenStream, has_exact_times: bool) -> float:
    """Return the stream's speed so far. A server's first tokens can arrive all at once."""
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
