"""Cancel a long request midway, and watch what the backend really does."""

from dataclasses import replace

from ....errors import Unverified
from ....machine.osfiles import Unreadable
from ....sessions.activity import ActivityUnreadable
from ....sessions.session import Observable
from ....sessions.stream import TokenStream
from ....sessions.text import TextEngine
from ..activity_watch import ActivityWatch
from ..prompt_set import ENDLESS_TEXT, counting_prompts
from ..situations import SHORT_REQUEST_TOKENS, Situation, SituationLog, submit_greedy
from .cpu_time import CpuTimeObserver
from .evidence import (
    ROOM_FOR_A_TEMPLATE,
    Cancellation,
    CancelObserver,
    Companion,
    Stop,
    require_running,
)
from .gauges import GaugeObserver

_MAX_TOKENS, _MIN_TOKENS = 4096, 64


async def cancel_midway(
    engine: TextEngine, after_events: int, log: SituationLog | None = None
) -> Cancellation:
    """Cancel a long request after `after_events` events, and report what the backend did.

    `log` receives the tokens of every request.
    """
    try:
        return await _cancel(engine, after_events, log or SituationLog())
    except ActivityUnreadable as error:
        raise Unverified(f"The server's metrics stopped answering. {error}") from None


async def _cancel(engine: TextEngine, after_events: int, log: SituationLog) -> Cancellation:
    prompt, beside, after = counting_prompts(engine.tokenizer)
    if engine.stops_at_end_of_text:
        prompt = engine.tokenizer.encode(ENDLESS_TEXT)
    asked = _tokens_to_fill(engine, max(map(len, (prompt, beside, after))))
    alone = await _run_alone(engine, log, [beside, after])
    observer = await _start_observer(engine, after_events)
    victim = await observer.submit(prompt, asked)
    async for event in victim:
        if event.index + 1 == after_events:
            break
    neighbour = await observer.add_neighbour(victim, beside)
    await require_running(victim, neighbour)
    stop = await observer.cancel(victim, neighbour)
    is_shared = not engine.observes(Observable.SLOTS)
    has_stopped = stop.stop_s is not None and stop.generated_tokens < asked
    next_tokens = SHORT_REQUEST_TOKENS
    if is_shared and has_stopped and not observer.is_estimate:
        # A server may cap every answer, which looks like a stop. A longer request finds a cap.
        next_tokens = max(next_tokens, stop.generated_tokens + 1)
    following = await Companion.finish(next_request := await observer.submit(after, next_tokens))
    if has_stopped and (observer.is_estimate or engine.stops_at_end_of_text):
        await _rule_out_a_natural_end(engine, prompt, victim, stop)
    log.add(Situation.CANCELLED, victim, prompt)
    log.add(Situation.BESIDE_CANCEL, neighbour, beside)
    log.add(Situation.AFTER_CANCEL, next_request, after)
    companions = {"the request beside the cancel": neighbour, "the next one": next_request}
    is_capped = following.finish_reason == "length" and not following.is_complete
    return Cancellation(
        asked_tokens=following.tokens if is_shared and is_capped else asked,
        delivered_tokens=len(victim.events),
        dropped_tokens=victim.dropped_tokens,
        late_tokens=victim.late_tokens + len([event async for event in victim]),
        stop_s=stop.stop_s,
        generated_tokens=stop.generated_tokens,
        generated_after_stop=stop.generated_after_stop,
        idle_cores=stop.idle_cores,
        neighbour=await _explain_early_end(engine, stop.neighbour, beside),
        next_request=await _explain_early_end(engine, following, after),
        kv_left_in_use=stop.kv_left_in_use,
        changed_requests=_changed(companions, alone) if alone else None,
        from_cpu_time=observer.is_estimate,
    )


async def _start_observer(engine: TextEngine, after_events: int) -> CancelObserver:
    """Observe the backend's gauges or, if it has none, its processes."""
    try:
        return GaugeObserver(engine, await ActivityWatch.start(engine), after_events)
    except ActivityUnreadable as no_metrics:
        try:
            return await CpuTimeObserver.start(engine, engine.processes())
        except Unreadable as no_processes:
            raise Unverified(
                "Only a server's metrics or its CPU time can show that it stopped. The CPU time "
                f"is unknown, because {no_processes}. {no_metrics}"
            ) from None


async def _rule_out_a_natural_end(
    engine: TextEngine, prompt: list[int], victim: TokenStream, stop: Stop
) -> None:
    """Raise Unverified unless the cancelled request, left alone, runs well past its stop."""
    delivered = victim.usage.completion_tokens
    doubt = max(stop.generated_tokens - delivered, 0) + stop.neighbour.asked_tokens
    tokens = min(delivered + 2 * doubt, victim.max_tokens)
    async with await submit_greedy(engine, prompt, tokens) as again:
        await again.finish()
    if (count := again.usage.completion_tokens) < tokens and not again.usage.may_have_more_tokens:
        raise Unverified(
            f"Without a cancel, the server also ends this answer after {count} tokens, so the "
            "stop proves nothing. Remove any limit on the length of its answers."
        )


async def _explain_early_end(engine: TextEngine, seen: Companion, prompt: list[int]) -> Companion:
    """Repeat a request that ended early, to tell the model's end-of-text from harm."""
    if not (engine.stops_at_end_of_text and seen.finish_reason == "stop" and seen.tokens):
        return seen
    again = await Companion.finish(await submit_greedy(engine, prompt, seen.asked_tokens))
    return replace(seen, ends_there_alone=again == seen)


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


def _tokens_to_fill(engine: TextEngine, prompt_tokens: int) -> int:
    """Return the number of tokens that fill the rest of the context."""
    asked = min(_MAX_TOKENS, engine.max_model_len - prompt_tokens)
    if asked < _MIN_TOKENS:
        raise Unverified("The context is too short for this test. Raise --max-model-len.")
    if not engine.tokenizer.is_exact:
        asked = max(asked - ROOM_FOR_A_TEMPLATE, asked // 2)
    return asked
