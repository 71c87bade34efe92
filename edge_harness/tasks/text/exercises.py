"""Generate tokens in each situation, such as concurrent requests, for parity to compare."""

import asyncio
from collections.abc import Iterator
from itertools import cycle, islice

from ...models.model import Model
from ...planning.planner import DEFAULT_CONTEXT
from ...sessions.session import Observable
from ...sessions.text import TextEngine
from .activity_watch import QUIET_S
from .prompt_set import counting_prompts, prompt_of_length, twelve_prompts
from .situations import SHORT_REQUEST_TOKENS, Situation, SituationLog, submit_greedy

_CONCURRENT = ("story", "python", "short-chat")
_MOST_CONCURRENT = 9
_TOKENS_BEFORE_CANCEL = _TOKENS_BEFORE_BOUNDARY = 8
_LONGEST_REQUEST = 1024
_SERVER_SPARE_TOKENS = 2  # llama-server stops a request just before its context is full.
_TOO_SHORT = "the context is too short"


async def exercise(engine: TextEngine, log: SituationLog, model: Model) -> None:
    """Run the situations that need no restart. `model` tells where the boundaries are."""
    context = min(engine.max_model_len, model.architecture.context_limit)
    prompts = twelve_prompts(engine.tokenizer)
    short = [prompts[name] for name in _CONCURRENT]
    short = [each for each in short if len(each) + SHORT_REQUEST_TOKENS < context]
    if len(short) < 2:
        requests = (Situation.CONCURRENT, Situation.SLOW_CONSUMER, Situation.CANCELLED)
        log.not_exercised |= dict.fromkeys(requests, _TOO_SHORT)
    else:
        # The cancel comes first. The request after it may get another slot than the cancelled
        # request's, and only the concurrent requests are sure to use every slot.
        if Situation.AFTER_CANCEL not in log.done:  # The cancellation criterion may have run.
            await _cancel(engine, log, context)
        await _run_together(engine, log, short)
        await _read_slowly(engine, log, short, context)
    if not engine.observes(Observable.MEMORY):  # Otherwise the memory check fills the context.
        # A server's context can be far longer than a reference can score.
        end = min(context, engine.route.settings.max_model_len or DEFAULT_CONTEXT)
        await _run_end_of_context(engine, log, end - _SERVER_SPARE_TOKENS)
        context -= _SERVER_SPARE_TOKENS
    await _cross_boundaries(engine, log, model, context)


async def kill_during_a_request(engine: TextEngine) -> None:
    prompt = counting_prompts(engine.tokenizer)[0][: engine.max_model_len - 1]
    await submit_greedy(engine, prompt, engine.max_model_len - len(prompt))
    await engine.kill()


async def run_after_restart(engine: TextEngine, log: SituationLog) -> None:
    prompt = counting_prompts(engine.tokenizer)[1][: engine.max_model_len - 1]
    tokens = min(SHORT_REQUEST_TOKENS, engine.max_model_len - len(prompt))
    await log.finish(Situation.AFTER_RESTART, await submit_greedy(engine, prompt, tokens), prompt)


async def _cross_boundaries(
    engine: TextEngine, log: SituationLog, model: Model, context: int
) -> None:
    async def run(situation: Situation, length: int, end: int) -> None:
        prompt = prompt_of_length(engine.tokenizer, length)
        stream = await submit_greedy(engine, prompt, min(end, context) - length)
        await log.finish(situation, stream, prompt)

    # The last chunk then has one token, which a runtime can mistake for a decode step.
    workload = engine.plan.workload
    if workload and (length := workload.max_num_batched_tokens + 1) < context:
        await run(Situation.PREFILL_CHUNK, length, length + SHORT_REQUEST_TOKENS)
    for situation, position in _boundaries(model):
        # The token at position + 1 is the first that is computed from more than `position` tokens.
        if position + 1 < context:
            length = max(1, position - _TOKENS_BEFORE_BOUNDARY)
            await run(situation, length, position + SHORT_REQUEST_TOKENS)
        else:
            log.not_exercised[situation] = f"{_TOO_SHORT} to pass position {position}"


def _boundaries(model: Model) -> Iterator[tuple[Situation, int]]:
    """Yield each position at which the model's attention changes."""
    windows = sorted({layer.window or 0 for layer in model.architecture.attention})
    boundaries = [(Situation.SLIDING_WINDOW, window) for window in windows]
    for situation, position in (*boundaries, (Situation.ROPE_SWITCH, model.rope_switch())):
        if position and position < model.architecture.context_limit:
            yield situation, position


async def _run_together(engine: TextEngine, log: SituationLog, prompts: list[list[int]]) -> None:
    """Fill every slot at once, and queue a request that must reuse a freed slot."""
    count = min(max(len(prompts), (engine.max_num_seqs or 0) + 1), _MOST_CONCURRENT)
    prompts = list(islice(cycle(prompts), count))
    streams = await asyncio.gather(*(submit_greedy(engine, prompt) for prompt in prompts))
    for stream, prompt in zip(streams, prompts, strict=True):
        await log.finish(Situation.CONCURRENT, stream, prompt)


async def _read_slowly(
    engine: TextEngine, log: SituationLog, prompts: list[list[int]], context: int
) -> None:
    """Pause a stream while another request runs, and then read the stream to its end."""
    prompt, other = prompts[:2]
    # A fast model can finish before the pause reaches it, so the request grows until one pauses.
    for length in (SHORT_REQUEST_TOKENS, 256, _LONGEST_REQUEST):
        tokens = min(length, context - len(prompt))
        stream = await submit_greedy(engine, prompt, tokens)
        with stream.paused():
            beside = await submit_greedy(engine, other)
            await asyncio.sleep(QUIET_S)
            was_too_fast = stream.has_ended and engine.observes(Observable.SLOTS)
        await log.finish(Situation.SLOW_CONSUMER, stream, prompt)
        await log.finish(Situation.SLOW_CONSUMER, beside, other)
        if not was_too_fast:
            return
    log.not_exercised[Situation.SLOW_CONSUMER] = "the request ended before it could be paused"


async def _cancel(engine: TextEngine, log: SituationLog, context: int) -> None:
    """Cancel a request beside another, and then run a third. This needs no gauges."""
    prompt, beside, following = counting_prompts(engine.tokenizer)
    tokens = min(_LONGEST_REQUEST, context - len(prompt))
    async with await submit_greedy(engine, prompt, tokens) as victim:
        async for event in victim:
            if event.index + 1 == _TOKENS_BEFORE_CANCEL:
                break
        neighbour = await submit_greedy(engine, beside)
        if (engine.max_num_seqs or 1) > 1:  # Otherwise the neighbour may be queued.
            await anext(neighbour, None)
        if victim.has_ended:
            log.not_exercised[Situation.CANCELLED] = "the request ended before the cancel"
    log.add(Situation.CANCELLED, victim, prompt)
    await log.finish(Situation.BESIDE_CANCEL, neighbour, beside)
    await log.finish(Situation.AFTER_CANCEL, await submit_greedy(engine, following), following)


async def _run_end_of_context(engine: TextEngine, log: SituationLog, context: int) -> None:
    if engine.context_limit is None:
        log.not_exercised[Situation.END_OF_CONTEXT] = "the server does not report its context"
    elif context <= SHORT_REQUEST_TOKENS:
        log.not_exercised[Situation.END_OF_CONTEXT] = _TOO_SHORT
    else:
        prompt = prompt_of_length(engine.tokenizer, context - SHORT_REQUEST_TOKENS)
        await log.finish(Situation.END_OF_CONTEXT, await submit_greedy(engine, prompt), prompt)
