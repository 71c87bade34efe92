"""The text engine on vLLM's AsyncLLM, and the plain `vllm.LLM`."""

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
from .config import engine_arguments
from .requests import Requests, SchedulerView, sampling

T = TypeVar("T")


class VllmText(Service):
    packages = ("vllm", "torch", "numpy")
    _engine: Any = None

    @queued
    def load(self, **planned: Any) -> dict[str, Any]:
        arguments = vllm.AsyncEngineArgs(**engine_arguments(**planned), disable_log_stats=True)
        view = SchedulerView(self.report_progress)
        self._engine = AsyncLLM.from_engine_args(arguments, stat_loggers=[lambda *_: view])
        self._requests = Requests(self._engine, view, planned["sequences"], self.send)
        self._loop = asyncio.SelectorEventLoop()  # On Windows, zmq works on no other kind.
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self._await(self._trace(min(WARM_UP_TOKENS, planned["max_length"] - 2) or 1))

    async def _trace(self, prompt_tokens: int) -> dict[str, Any]:
        """A real prefill and a real decode step, through the scheduler."""
        await self._engine.collective_rpc("edge_start_trace")
        prompt = {"prompt_token_ids": [0] * prompt_tokens}
        async for _ in self._engine.generate(prompt, sampling(2), "warm-up"):
            pass
        (operators,) = await self._engine.collective_rpc("edge_end_trace")
        return {"operators": operators}

    def _await(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    @immediate
    def submit(self, **request: Any) -> None:
        self._await(self._requests.submit(Request(**request)))

    @immediate
    def cancel(self, stream: int, epoch: int) -> None:
        self._await(self._requests.cancel(stream, epoch))

    @immediate
    def acknowledge(self, stream: int, chunks: int) -> None:
        self._await(self._requests.acknowledge(stream, chunks))

    @immediate
    def status(self) -> dict[str, Any]:
        used = [process.cpu_times() for process in (psutil.Process(), *_children())]
        cpu_s = sum(each.user + each.system for each in used)
        return {**self._await(self._requests.status()), "cpu_s": cpu_s}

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
    def load(self, **planned: Any) -> None:
        self._llm = vllm.LLM(**engine_arguments(**planned))

    @queued
    def generate(self, prompt: list[int], count: int) -> list[int]:
        (output,) = self._llm.generate(
            {"prompt_token_ids": prompt}, sampling(count), use_tqdm=False
        )
        self.report_progress()
        return list(output.outputs[0].token_ids)

    def close(self) -> None:
        if self._llm:
            self._llm.llm_engine.engine_core.shutdown()
