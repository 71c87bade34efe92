"""Send a cell's requests at once, and record when each token arrives."""

import asyncio
import time
from pathlib import Path
from typing import Self

from ..errors import BadInput, WorkerError
from ..machine import osfiles
from ..machine.open_files import require_connections
from ..sessions.session import Observable
from ..sessions.stream import TokenStream
from ..sessions.text import TextEngine
from ..tasks.text.fresh_prompts import FreshPrompts
from .cells import Cell
from .energy import EnergyMeter
from .speeds import Batch, Timeline

_SCHEDULER_TIMES = Path("/proc/thread-self/schedstat")
_ENDED_EARLY = (
    "The model ended its answer early, and the server cannot ignore end-of-text. "
    "Lower --gen-tokens."
)


class Sender:
    """A load generator for one cell. As a context manager, it also runs the energy meter."""

    def __init__(self, engine: TextEngine, cell: Cell) -> None:
        if (limit := engine.context_limit) and cell.length > limit:
            raise BadInput(
                f"This cell needs {cell.length} tokens, but the context has only {limit}. "
                "Lower --prompt-tokens, --context-tokens or --gen-tokens, or raise --max-model-len."
            )
        if engine.route.spec.backend.is_server:
            require_connections(cell.concurrency)
        self._engine, self._cell = engine, cell
        self._prompts = FreshPrompts(engine.tokenizer.encode)
        # Each request has a context of its own, as each user of a server would.
        cached = cell.context_tokens if cell.phase else 0
        self._contexts = [self._prompts.take(cached) for _ in range(cell.concurrency)]
        kind = engine.route.device.kind if engine.observes(Observable.PLACEMENT) else None
        self.device_kind = kind
        self.meter = EnergyMeter.find(kind) if engine.runs_on_this_host else EnergyMeter({})

    def __enter__(self) -> Self:
        self.meter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.meter.stop()

    async def send(self, gen_tokens: int | None = None, fresh: bool = False) -> Batch:
        """Send one batch of new prompts. A cached cell repeats its contexts, unless `fresh`."""
        cell = self._cell
        length, gen_tokens = cell.length - cell.gen_tokens, gen_tokens or cell.gen_tokens
        kept = [[] if fresh else context for context in self._contexts]
        prompts = [context + self._new_prompt(length - len(context)) for context in kept]
        batch, joules = Batch(), self.meter.joules()
        cpu_s, waited_s, began = time.thread_time(), _waited_for_a_core_s(), time.perf_counter()
        requests = (self._request(prompt, gen_tokens) for prompt in prompts)
        # With return_exceptions, no request outlives this call, even if the call is cancelled.
        outcomes = await asyncio.gather(*requests, return_exceptions=True)
        for error in (each for each in outcomes if isinstance(each, BaseException)):
            raise error
        batch.duration_s = time.perf_counter() - began
        batch.client_cpu_s = time.thread_time() - cpu_s
        batch.client_busy_s = batch.client_cpu_s + _waited_for_a_core_s() - waited_s
        if joules is not None and (joules_after := self.meter.joules()) is not None:
            batch.joules = joules_after - joules
        for outcome in outcomes:
            if isinstance(outcome, str):
                batch.failures.append(outcome)
            elif isinstance(outcome, TokenStream):
                self._add(batch, outcome, length, began)
        return batch

    def _new_prompt(self, length: int) -> list[int]:
        prompt = self._prompts.take(length)
        return self._prompts.without_end(prompt) if self._engine.stops_at_end_of_text else prompt

    async def _request(self, prompt: list[int], gen_tokens: int) -> TokenStream | str:
        """Send one request. Return its finished stream, or the error message if it failed."""
        try:
            stream = await self._engine.submit(prompt, max_tokens=gen_tokens, ignore_eos=True)
            async with stream:
                return await stream.finish()
        except WorkerError as error:
            return str(error)

    def _add(self, batch: Batch, stream: TokenStream, prompt_tokens: int, began: float) -> None:
        """Add a finished request to the batch: as a timeline, a failure or an untimed request."""
        usage, sent_s = stream.usage, stream.submitted_at - began
        count, token_s = usage.completion_tokens, [sent_s + it for it in stream.token_times]
        is_models_end = usage.finish_reason == "stop" and self._engine.stops_at_end_of_text
        if is_models_end and count < stream.max_tokens:
            batch.untimed.append(_ENDED_EARLY)
        elif count != stream.max_tokens and not usage.may_have_more_tokens:
            batch.failures.append(f"{count} tokens arrived, not {stream.max_tokens}")
        elif usage.why_untimed:
            batch.untimed.append(usage.why_untimed)
        elif len(token_s) != count or usage.ttfr_s is None:
            batch.failures.append(f"the backend counted {count} tokens, but {len(token_s)} arrived")
        else:
            read = usage.prompt_tokens or prompt_tokens
            if self._cell.phase:  # Some servers leave the cached context out of their count.
                read = max(read, prompt_tokens)
            first_response_s = sent_s + usage.ttfr_s
            batch.finished.append(
                Timeline(sent_s, first_response_s, token_s, read, usage.cached_tokens)
            )


def _waited_for_a_core_s() -> float:
    """Return how long this thread has waited for a CPU core, or 0 if the OS does not report it."""
    times_ns = osfiles.read(_SCHEDULER_TIMES).split()
    return int(times_ns[1]) / 1e9 if times_ns else 0.0
