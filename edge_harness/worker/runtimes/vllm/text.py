"""The text engine on vLLM's AsyncLLM, and the plain runtime on `vllm.LLM`."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import psutil  # vLLM requires it.
import vllm
from vllm.v1.engine.async_llm import AsyncLLM

from ...memory import peak_resident_bytes
from ...service import Service, immediate, queued
from ...text.request import Request
from ...text.service import WARM_UP_TOKENS
from ...wire import calls
from ...wire.evidence import Operator, Trace
from .config import engine_arguments
from .requests import Requests, SchedulerView, sampling

T = TypeVar("T")


class VllmText(Service):
    packages = ("vllm", "torch", "numpy")
    _engine: Any = None

    @queued
    def load(self, call: calls.LoadVllm) -> Trace:
        arguments = vllm.AsyncEngineArgs(**engine_arguments(call), disable_log_stats=True)
        view = SchedulerView(self.report_progress)
        self._engine = AsyncLLM.from_engine_args(arguments, stat_loggers=[lambda *_: view])
        self._requests = Requests(self._engine, view, call.sequences, self.send)
        self._loop = asyncio.SelectorEventLoop()  # On Windows, zmq requires a selector event loop.
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self._await(self._trace(min(WARM_UP_TOKENS, call.max_length - 2) or 1))

    async def _trace(self, prompt_tokens: int) -> Trace:
        """Trace one prefill and one decode step, both run through vLLM's scheduler."""
        await self._engine.collective_rpc("edge_start_trace")
        prompt = {"prompt_token_ids": [0] * prompt_tokens}
        async for _ in self._engine.generate(prompt, sampling(2), "warm-up"):
            pass
        (operators,) = await self._engine.collective_rpc("edge_end_trace")
        return Trace([Operator(**each) for each in operators])

    def _await(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    @immediate
    def submit(self, call: calls.Submit) -> None:
        self._await(self._requests.submit(Request(**vars(call))))

    @immediate
    def cancel(self, call: calls.Cancel) -> None:
        self._await(self._requests.cancel(call.stream, call.epoch))

    @immediate
    def acknowledge(self, call: calls.Acknowledge) -> None:
        self._await(self._requests.acknowledge(call.stream, call.chunks))

    @immediate
    def status(self, _: calls.GetStatus) -> calls.SchedulerStatus:
        used = [process.cpu_times() for process in (psutil.Process(), *_children())]
        return self._await(self._requests.status(sum(it.user + it.system for it in used)))

    @queued
    def write_logits(self, call: calls.WriteLogits) -> list[list[tuple[int, float]]]:
        return self._await(self._top_log_probabilities(call))

    async def _top_log_probabilities(
        self, call: calls.WriteLogits
    ) -> list[list[tuple[int, float]]]:
        prompt, options = {"prompt_token_ids": call.tokens}, sampling(1, prompt_logprobs=call.top)
        outputs = [each async for each in self._engine.generate(prompt, options, "logits")]
        rows = outputs[-1].prompt_logprobs[call.start :]
        return [[(token, each.logprob) for token, each in row.items()] for row in rows]

    def children_peak_bytes(self) -> int:
        return sum(_peak_of(process) for process in _children())

    def device_peak_bytes(self) -> int | None:
        peaks: list[int | None] = self._await(self._engine.collective_rpc("edge_device_peak_bytes"))
        return peaks[0]

    def close(self) -> None:
        if self._engine:
            self._engine.shutdown()


def _children() -> list[psutil.Process]:
    found = psutil.Process().children(recursive=True)
    return [each for each in found if each.status() != psutil.STATUS_ZOMBIE]


def _peak_of(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.NoSuchProcess):
        now = process.memory_info()
        return int(getattr(now, "peak_wset", 0) or peak_resident_bytes(process.pid) or now.rss)
    return 0


class VllmPlain(Service):
    packages = VllmText.packages
    _llm: Any = None

    @queued
    def load(self, call: calls.LoadVllm) -> Trace:
        self._llm = vllm.LLM(**engine_arguments(call))
        return Trace()

    @queued
    def generate(self, call: calls.Generate) -> list[int]:
        prompt = {"prompt_token_ids": call.prompt}
        (output,) = self._llm.generate(prompt, sampling(call.count), use_tqdm=False)
        self.report_progress()
        return list(output.outputs[0].token_ids)

    def close(self) -> None:
        if self._llm:
            self._llm.llm_engine.engine_core.shutdown()
