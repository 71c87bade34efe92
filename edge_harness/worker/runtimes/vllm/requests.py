"""Run requests in vLLM's async engine, and read the state of vLLM's scheduler."""

import asyncio
from collections.abc import Callable
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind
from vllm.v1.metrics.loggers import StatLoggerBase

from ...text.request import Request
from ...wire.calls import SchedulerStatus
from ...wire.messages import Send


def sampling(max_tokens: int, temperature: float = 0, **more: Any) -> Any:
    return vllm.SamplingParams(
        max_tokens=max_tokens, temperature=temperature, ignore_eos=True, detokenize=False, **more
    )


class SchedulerView(StatLoggerBase):  # type: ignore[misc]
    """The statistics of vLLM's scheduler after its latest step.

    Cancellation is checked with these statistics, because `abort()` returns even if nothing
    stopped.
    """

    def __init__(self, on_prefill: Callable[[], None]) -> None:
        self._on_prefill = on_prefill
        self.running = self.waiting = self.generated = 0
        self.kv_usage = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        if scheduler_stats:
            self.running = scheduler_stats.num_running_reqs
            self.waiting = scheduler_stats.num_waiting_reqs
            self.kv_usage = scheduler_stats.kv_cache_usage
        if iteration_stats:
            self.generated += iteration_stats.num_generation_tokens
        else:
            self._on_prefill()

    def log_engine_initialized(self) -> None:
        pass


class Requests:
    """The open requests. Every method runs on the engine's event loop."""

    def __init__(self, engine: Any, view: SchedulerView, slots: int, send: Send) -> None:
        self._engine, self._view, self._slots, self._send = engine, view, slots, send
        self._open: dict[int, Request] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def submit(self, request: Request) -> None:
        self._open[request.stream] = request
        self._tasks.add(task := asyncio.create_task(self._generate(request)))
        task.add_done_callback(self._tasks.discard)
        await asyncio.sleep(0)

    async def cancel(self, stream: int, epoch: int) -> None:
        if request := self._open.get(stream):
            request.cancel(epoch)
            await self._engine.abort(str(stream))
            self._flush(request)

    async def acknowledge(self, stream: int, chunks: int) -> None:
        if request := self._open.get(stream):
            request.unacknowledged_chunks -= chunks
            self._flush(request)

    async def status(self, cpu_s: float) -> SchedulerStatus:
        """Return the scheduler's status.

        vLLM reports only counts, so a request that vLLM fails to stop appears as a missing free
        slot.
        """
        live = [request for request in self._open.values() if not request.finish_reason]
        waiting = [request.stream for request in live if not request.generated]
        running, view = {str(it.stream): it.generated for it in live if it.generated}, self._view
        free_slots = self._slots - view.running - max(0, view.waiting - len(waiting))
        return SchedulerStatus(running, waiting, free_slots, view.generated, cpu_s, view.kv_usage)

    async def _generate(self, request: Request) -> None:
        try:
            parameters = sampling(
                request.max_tokens,
                request.temperature,
                seed=request.seed,
                stop_token_ids=request.stop_tokens,
                output_kind=RequestOutputKind.DELTA,
            )
            prompt = {"prompt_token_ids": request.prompt}
            async for output in self._engine.generate(prompt, parameters, str(request.stream)):
                self._take(request, output)
                if request.finish_reason == "cancelled" and not output.finished:
                    # The first abort reached vLLM before the request did, so abort again.
                    await self._engine.abort(str(request.stream))
            request.finish_reason = request.finish_reason or "stop"
        except Exception as error:
            cause = error.__cause__ or error
            request.finish_reason, request.error = "error", f"{type(cause).__name__}: {cause}"
        self._flush(request)

    def _take(self, request: Request, output: Any) -> None:
        for token in output.outputs[0].token_ids:
            if not request.finish_reason:
                request.add(token)
        if output.outputs[0].finish_reason == "error":
            raise RuntimeError("vLLM ended the request with an error")
        if (stats := output.metrics) and stats.scheduled_ts:
            request.queued_s = stats.scheduled_ts - stats.queued_ts
            request.device_s = max(0.0, stats.last_token_ts - stats.scheduled_ts)
        # Send the last chunk after the generator ends, when the scheduler's statistics are current.
        if not output.finished:
            self._flush(request)

    def _flush(self, request: Request) -> None:
        """Send the chunks that are due. For a slow consumer, keep them: vLLM cannot pause."""
        while request.stream in self._open and (request.can_step or request.is_drained):
            if not (request.finish_reason or request.chunk_is_due()):
                return
            self._send(chunk := request.take_chunk())
            if chunk.end:
                del self._open[request.stream]
