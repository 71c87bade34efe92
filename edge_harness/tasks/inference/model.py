"""A loaded model of any inference task: its processor's worker, and its program's."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ...errors import BadInput, HarnessError
from ...models.task_model import TaskModel
from ...sessions.session import Session
from ...sessions.steps import ProgramSession, StepSession
from ...worker.wire.inference import Interrupt
from ...worker.wire.tensors import Tensors
from .hooks import InferenceHooks

T = TypeVar("T")


class InferenceModel(Session):
    """The model behind the `edge_model` fixture. It works on one request at a time."""

    def __init__(
        self,
        task: InferenceHooks,
        model: TaskModel,
        processor: StepSession,
        program: ProgramSession,
    ) -> None:
        self.task, self.model, self.processor, self.program = task, model, processor, program
        self.route, self.versions = program.route, program.versions
        self._lock = asyncio.Lock()
        self._latest: object = None

    @property
    def is_usable(self) -> bool:
        return self.processor.worker.is_usable and self.program.worker.is_usable

    async def __call__(self, value: Any) -> Any:
        """Return the answer to a picture, a text or audio. A cancel interrupts the model."""
        answer = await self._in_thread(partial(self.answer, self.task.to_sample(value)))
        return self.task.present(answer, self.model)

    async def stream(self, value: Any) -> AsyncIterator[Any]:
        """Yield the answer in pieces. The model computes a piece only when it is asked for."""
        async for piece in self.pieces(self.task.to_sample(value)):
            yield self.task.present(piece, self.model)

    async def pieces(self, sample: Tensors) -> AsyncGenerator[Tensors, None]:
        """Yield what `steps` yields, without blocking. A cancel interrupts the model."""
        pieces = self.steps(sample)
        while (piece := await self._in_thread(partial(next, pieces, None))) is not None:
            yield piece

    def steps(self, sample: Tensors) -> Iterator[Tensors]:
        """Yield the pieces of a sample's answer. Each step blocks."""
        self._latest = request = object()
        for inputs in self.processor.steps("prepare", sample):
            for output in self.program.steps("run", inputs):
                for piece in self._finished(output):
                    yield piece
                    if self._latest is not request:
                        raise BadInput("A later request ended this stream. Read one at a time.")

    def answer(self, sample: Tensors) -> Tensors:
        return self.task.join(list(self.steps(sample)))

    def timed(self, sample: Tensors) -> dict[str, float]:
        """Answer a sample, and return the benchmark's metrics for it."""
        busy_s, started = self.program.busy_s, time.perf_counter()
        timeline = [(time.perf_counter() - started, piece) for piece in self.steps(sample)]
        timings = self.task.timings(sample, timeline, time.perf_counter() - started)
        return {**timings, "model_s": self.program.busy_s - busy_s}

    def process_ids(self) -> set[int]:
        return self.program.worker.process_ids() | self.processor.worker.process_ids()

    async def raise_if_lost(self) -> None:
        await self.program.worker.raise_if_lost()
        await self.processor.worker.raise_if_lost()

    async def close(self) -> None:
        await asyncio.gather(self.program.close(), self.processor.close())

    def _finished(self, output: Tensors) -> Iterator[Tensors]:
        return self.processor.steps("finish", output) if self.task.finishes else iter([output])

    async def _in_thread(self, step: Callable[[], T]) -> T:
        """Run a blocking step beside the event loop. If cancelled, wait until the step stops."""
        async with self._lock:
            running = asyncio.ensure_future(asyncio.to_thread(step))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                await asyncio.shield(self._interrupt(running))
                raise

    async def _interrupt(self, running: "asyncio.Future[Any]") -> None:
        worker, deadline = self.program.worker, self.route.settings.cancel_timeout
        until = time.monotonic() + deadline
        self._latest = None  # If a piece cannot be interrupted, it is at least the last one.
        with suppress(HarnessError):  # An interrupted step fails.
            # Repeat, because the step may still be in the processor.
            while not running.done() and time.monotonic() < until:
                await worker.call(Interrupt())
                await asyncio.wait([running], timeout=0.02)
            if not running.done():
                await worker.kill(f"did not stop within --cancel-timeout ({deadline:g} s)")
        with suppress(HarnessError):
            await running
