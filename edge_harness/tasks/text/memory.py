"""Fill an engine's context, read its peak memory, and check that the memory is released."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from ...client.memory import MemoryUse
from ...config.values import format_size
from ...errors import Unverified
from ...machine.osfiles import Unreadable
from ...planning.budget import Budget
from ...planning.planner import DEFAULT_CONTEXT
from ...planning.target import target_of
from ...sessions.text import ClaimedMemory, TextEngine
from .prompt_set import prompt_of_length
from .situations import SHORT_REQUEST_TOKENS, Situation, SituationLog, submit_greedy

_SERVER_SPARE_TOKENS = 2  # llama-server stops a request just before its context is full.
_SERVER_FULL_SHARE = 0.9  # Without the model's tokenizer, a prompt's length is approximate.
_FILL_ATTEMPTS, _SAMPLE_S = 4, 0.25
_NO_CONTEXT = "The server does not report its context length. Give --max-model-len."


@dataclass(frozen=True)
class MemoryCheck:
    """The evidence of the memory criterion."""

    peak_bytes: int | None
    """The peak in the pool of the route's device. None if any part was not measured."""
    budget_bytes: int | None
    """For a server, --memory-limit if it was given."""
    overruns: list[str]
    """Each pool whose peak is known to be over its part of the budget."""
    context_tokens: int
    """The number of tokens that the context really reached."""
    max_model_len: int
    measured: MemoryUse
    worker_gone: bool | None = None
    """None for a server that the harness did not start, like the next two fields."""
    reservation_returned: bool | None = None
    budget: Budget | None = None
    claimed: ClaimedMemory | None = None
    why_unverified: str | None = None

    @property
    def is_full(self) -> bool:
        share = 1 if self.budget else _SERVER_FULL_SHARE
        return self.context_tokens >= share * self.max_model_len

    @property
    def remedy(self) -> str:
        """What to do about an overrun."""
        if not self.budget:
            return "Use a smaller model or context, or raise --memory-limit."
        return (
            "If the runtime really needs that much, raise runtime-reserve in the route's profile "
            "table."
        )

    def __str__(self) -> str:
        peak = "unmeasured" if self.peak_bytes is None else format_size(self.peak_bytes)
        if self.budget_bytes:
            return f"peak {peak} of a budget of {format_size(self.budget_bytes)}"
        return f"peak {peak} at {self.context_tokens} tokens, with no --memory-limit to compare"


async def fill_and_close(
    engine: TextEngine, log: SituationLog | None = None, start: Sequence[int] = ()
) -> MemoryCheck:
    """Run requests that fill the context, measure the peak memory, and close the engine.

    The prompt begins with `start` if that fits. `log` receives the generated tokens.
    """
    _, _, workload, budget = engine.plan.admission()
    context, target = workload.max_model_len, target_of(engine.route)
    decoded, log = min(SHORT_REQUEST_TOKENS, context - 1), log or SituationLog()
    prompt = [*start] if len(start) < context - decoded else []
    prompt += prompt_of_length(engine.tokenizer, context - decoded - len(prompt))
    requests = 1 if engine.preallocates_cache else workload.max_num_seqs
    streams = [await submit_greedy(engine, prompt, decoded) for _ in range(requests)]
    for stream in streams:
        await log.finish(Situation.END_OF_CONTEXT, stream, prompt)
    measured = await engine.memory()
    await engine.close()
    peak_bytes, overruns = measured.against(budget, target)
    on_gpu = engine.route.device.kind.startswith("gpu")
    is_measured = measured.peak_bytes and (measured.device_peak_bytes or not on_gpu)
    return MemoryCheck(
        peak_bytes=peak_bytes if is_measured else None,
        budget_bytes=budget.peak_bytes,
        overruns=overruns,
        context_tokens=len(prompt) + min(stream.usage.completion_tokens for stream in streams),
        max_model_len=context,
        worker_gone=engine.has_exited,
        reservation_returned=not engine.holds_reservation,
        measured=measured,
        budget=budget,
    )


async def fill_server(engine: TextEngine, log: SituationLog) -> MemoryCheck:
    """Fill the context of a user's server on this host, and sample its processes' memory."""
    try:
        processes = engine.processes()
    except Unreadable as error:
        raise Unverified(f"The server's memory is unknown, because {error}.") from None
    settings = engine.route.settings
    # A server's context can be far longer than a reference can score.
    context = min(engine.max_model_len, settings.max_model_len or DEFAULT_CONTEXT)
    filling, samples, why_a_proxy = asyncio.ensure_future(_fill(engine, context, log)), [], None
    try:
        while not filling.done():
            await asyncio.wait([filling], timeout=_SAMPLE_S)
            samples.append(processes.memory_bytes())
            why_a_proxy = why_a_proxy or processes.why_a_proxy()
    finally:
        filling.cancel()
    ram, gpu = map(max, zip(*samples, strict=True))
    claimed, limit = engine.claimed_memory, settings.memory_limit
    is_measured = not why_a_proxy and (gpu or not (claimed and claimed.gpu_bytes))
    peak = ram + gpu
    return MemoryCheck(
        peak_bytes=peak if is_measured else None,
        budget_bytes=limit,
        overruns=[f"{format_size(peak)}, against {format_size(limit)}"]
        if limit and peak > limit and not why_a_proxy
        else [],
        context_tokens=filling.result(),
        max_model_len=context,
        measured=MemoryUse(ram or None, None, ram, gpu or None),
        claimed=claimed,
        why_unverified=why_a_proxy or (None if engine.context_limit else _NO_CONTEXT),
    )


async def _fill(engine: TextEngine, context: int, log: SituationLog) -> int:
    """Run a request that nearly fills a server's context. Return the tokens that it reached."""
    room = context - SHORT_REQUEST_TOKENS - _SERVER_SPARE_TOKENS
    if engine.context_limit is None or room < 2:
        log.not_exercised[Situation.END_OF_CONTEXT] = "the context is unknown or too short"
        return 0
    # Words are only a guess at tokens, so approach the end by the server's own counts.
    length = room if engine.tokenizer.is_exact else room // 2
    for _ in range(_FILL_ATTEMPTS):
        prompt = prompt_of_length(engine.tokenizer, length)
        stream = await submit_greedy(engine, prompt)
        await log.finish(Situation.END_OF_CONTEXT, stream, prompt)
        counted = stream.usage.prompt_tokens
        read = max(counted or 0, length)
        reached = read + stream.usage.completion_tokens
        if reached >= _SERVER_FULL_SHARE * context or engine.tokenizer.is_exact or not counted:
            break
        length += int((room - read) * length / read * _SERVER_FULL_SHARE)
    return reached
