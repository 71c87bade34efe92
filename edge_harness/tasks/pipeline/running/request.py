"""One request on its way through the stages, which work side by side with queues between them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Any, Self

from ....errors import HarnessError, WorkerError
from ....worker.wire.tensors import Tensors
from .sentences import SentenceSplitter
from .stages import Stage
from .trace import StageTrace, State, join

QUEUE_PIECES = 2
"""The pieces that can wait after each stage: sentences, their audio, or tokens."""

_BATCH_S = 0.05
_END = object()


class _Queue:
    """A bounded queue that can be closed while it is full."""

    def __init__(self) -> None:
        self._pieces: asyncio.Queue[Any] = asyncio.Queue()
        self._room = asyncio.Semaphore(QUEUE_PIECES)
        self.taken = 0
        self.has_been_full = False

    async def take_room(self, timeout_s: float | None) -> bool:
        """Wait for room for one piece, and return whether there was some in time."""
        try:
            async with asyncio.timeout(timeout_s if self._room.locked() else None):
                return await self._room.acquire()
        except TimeoutError:
            self.has_been_full = True
            return False

    def add(self, piece: Any) -> None:
        self._pieces.put_nowait(piece)

    def close(self) -> None:
        self._pieces.put_nowait(_END)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (piece := await self._pieces.get()) is _END:
            self.close()
            raise StopAsyncIteration
        self.taken += 1
        self._room.release()
        return piece


class PipelineRequest:
    """An async iterator of the last stage's pieces. Leaving `async with` early cancels it."""

    def __init__(
        self,
        stages: Sequence[Stage],
        sample: Tensors,
        shut_down: Callable[[], Awaitable[None]],
        at_length: bool = False,
    ) -> None:
        """Start the request. With `at_length`, text that streams out goes on as long as it can."""
        self.stages, self.sample, self._shut_down = stages, sample, shut_down
        started_at = time.perf_counter()
        self.traces = [StageTrace(stage.name, started_at) for stage in stages]
        self.arrivals: list[tuple[float, Any]] = []
        """Each piece that the consumer has read, with its time from the start of the request."""
        self.error: BaseException | None = None
        self._queues = [_Queue() for _ in stages]
        self._is_stopping = False
        self._tasks = [
            asyncio.create_task(self._run(at, at_length and self._streams_out(at)))
            for at in range(len(stages))
        ]
        self._ending = asyncio.create_task(self._supervise())

    @property
    def has_ended(self) -> bool:
        """Whether every stage has stopped. Pieces may still wait to be read."""
        return self._ending.done()

    def ahead(self, index: int) -> int:
        """Return how many pieces a stage has made that its consumer has not taken."""
        return len(self.traces[index].outputs) - self._queues[index].taken

    async def until_started(self, index: int) -> None:
        """Wait until a stage's model has been given work, or until the request has ended."""
        await self.traces[index].began.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.stop()
        if self.error and not raised[1]:
            raise self.error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        piece = await anext(self._queues[-1], _END)
        if piece is _END or self._is_stopping:
            await asyncio.shield(self._ending)
            raise self.error or StopAsyncIteration
        self.arrivals.append((self.traces[-1].now_s(), piece))
        return piece

    async def finish(self) -> Self:
        """Read the request to its end."""
        async with self:
            async for _ in self:
                pass
        return self

    async def cancel(self) -> None:
        """Stop every stage, and wait for that. Raise WorkerError if a stage had to be killed."""
        await self.stop()
        if self.error:
            raise self.error

    async def stop(self) -> None:
        """Do what `cancel` does, but keep a failure in `error`."""
        self._stop_stages()
        await asyncio.shield(self._ending)

    def _stop_stages(self) -> None:
        if not self._is_stopping:  # A second cancel would interrupt the stages' own stopping.
            self._is_stopping = True
            for task in self._tasks:
                task.cancel()

    def _streams_out(self, index: int) -> bool:
        """Return whether a stage's output reaches the consumer before that output is complete."""
        return all(stage.takes_sentences for stage in self.stages[index + 1 :])

    async def _supervise(self) -> None:
        try:
            done, running = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_EXCEPTION)
            if running:
                self._stop_stages()
                await asyncio.wait(running)
            errors = [task.exception() for task in (*done, *running) if not task.cancelled()]
            self.error = next(filter(None, errors), None) or await self._loss()
            if isinstance(self.error, WorkerError):
                await self._shut_down()
        finally:
            self._queues[-1].close()
            for trace in self.traces:
                trace.began.set()

    async def _loss(self) -> HarnessError | None:
        """Return the error for a stage that died while it was idle, or was killed in a cancel."""
        for stage in self.stages:
            limit = f"--cancel-timeout ({stage.route.settings.cancel_timeout:g} s)"
            try:
                with stage.named_in_errors():
                    if self._is_stopping:
                        await stage.raise_if_gone(
                            f"it did not stop within {limit}, and was killed."
                        )
                    await stage.raise_if_gone()
            except HarnessError as error:
                return error
        return None

    async def _run(self, index: int, at_length: bool) -> None:
        stage, trace = self.stages[index], self.traces[index]
        is_last = stage is self.stages[-1]
        splits = not is_last and self.stages[index + 1].takes_sentences
        splitter = SentenceSplitter()

        async def emit(output: Any) -> None:
            for piece in splitter.add(output) if splits else [output]:
                await self._pass_on(index, piece)

        async def answer(sample: Tensors) -> None:
            await stage.raise_if_gone()
            trace.enter(State.BUSY)
            await stage.work(sample, trace, emit, at_length)
            trace.enter(State.WAITING)

        try:
            with stage.named_in_errors():
                await self._feed(index, answer)
            for sentence in splitter.finish():
                await self._pass_on(index, sentence)
            if not is_last:
                self._queues[index].close()
        finally:
            trace.enter(State.DONE)

    async def _feed(self, index: int, answer: Callable[[Tensors], Awaitable[None]]) -> None:
        """Give a stage the request's sample, each sentence, or the whole output before it."""
        stage, inputs = self.stages[index], self._queues[index - 1]
        if not index:
            await answer(self.sample)
        elif stage.takes_sentences:
            async for sentence in inputs:
                await answer(stage.to_sample(sentence))
        elif (whole := join([piece async for piece in inputs])) is not None:
            await answer(stage.to_sample(whole.strip() if isinstance(whole, str) else whole))

    async def _pass_on(self, index: int, piece: Any) -> None:
        trace, queue = self.traces[index], self._queues[index]
        trace.outputs.append((trace.now_s(), piece))
        before, stream = trace.state, trace.calls[-1].stream
        # Tokens come in batches, so even a quick consumer's queue is full for a moment.
        patience_s = _BATCH_S if stream and not queue.has_been_full else 0
        if not await queue.take_room(patience_s):
            trace.enter(State.HELD)
            with stream.paused() if stream else nullcontext():
                await queue.take_room(None)
            trace.enter(before)
        queue.add(piece)
