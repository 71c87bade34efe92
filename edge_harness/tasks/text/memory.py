"""Fill an engine's context, read its peak memory, and check that the memory is released."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...client.memory import MemoryUse
from ...config.values import format_size
from ...planning.budget import Budget
from ...planning.target import target_of
from ...sessions.text import TextEngine
from .prompt_set import prompt_of_length
from .situations import SHORT_REQUEST_TOKENS, Situation, SituationLog, submit_greedy


@dataclass(frozen=True)
class MemoryCheck:
    """The evidence of the memory criterion."""

    peak_bytes: int | None
    """The peak in the pool of the route's device. None if any part was not measured."""
    budget_bytes: int
    overruns: list[str]
    """Each pool whose peak is known to be over its part of the budget."""
    context_tokens: int
    """The number of tokens that the context really reached."""
    max_model_len: int
    worker_gone: bool
    reservation_returned: bool
    measured: MemoryUse
    budget: Budget

    def __str__(self) -> str:
        peak = "unmeasured" if self.peak_bytes is None else format_size(self.peak_bytes)
        return f"peak {peak} of a budget of {format_size(self.budget_bytes)}"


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
    peaks, allowed = measured.by_pool(target), target.needs(budget.peak_bytes, budget.host_bytes)
    on_gpu = engine.route.device.kind.startswith("gpu")
    is_measured = measured.peak_bytes and (measured.device_peak_bytes or not on_gpu)
    return MemoryCheck(
        peak_bytes=peaks[next(iter(allowed))] if is_measured else None,
        budget_bytes=budget.peak_bytes,
        overruns=[
            f"{format_size(peaks[pool])} of {pool}, against {format_size(size)}"
            for pool, size in allowed.items()
            if peaks[pool] > size
        ],
        context_tokens=len(prompt) + min(len(stream.events) for stream in streams),
        max_model_len=context,
        worker_gone=engine.has_exited,
        reservation_returned=not engine.holds_reservation,
        measured=measured,
        budget=budget,
    )
