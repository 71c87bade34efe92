"""A request's token stream from a worker process."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from ..client.worker import Worker
from ..errors import WorkerError
from ..models.tokenizer import TextStream
from ..worker.wire.calls import Acknowledge, Cancel
from ..worker.wire.messages import Chunk, End
from ..worker.wire.protocol import MAX_CHUNK_TOKENS, STREAM_WINDOW_CHUNKS, ProtocolError
from .stream import TokenEvent, TokenStream, Usage

# Acknowledge in batches: each acknowledgement wakes a worker thread and slows the decode loop.
_CHUNKS_TO_ACKNOWLEDGE = STREAM_WINDOW_CHUNKS // 2


class WorkerStream(TokenStream):
    def __init__(
        self,
        worker: Worker,
        number: int,
        prompt: list[int],
        max_tokens: int,
        text: TextStream,
        check_not_starved: Callable[[], None],
    ) -> None:
        super().__init__(prompt, max_tokens)
        self.id = number
        self.accepted_s = 0.0
        self._events: list[TokenEvent] = []
        self._worker, self._text, self._check_not_starved = worker, text, check_not_starved
        self._chunks: deque[tuple[deque[tuple[int, float]], float]] = deque()
        self._unacknowledged = 0
        self._arrival: asyncio.Future[None] = asyncio.Future()
        self._end: asyncio.Future[tuple[End, float]] = asyncio.Future()

    @property
    def events(self) -> list[TokenEvent]:
        return self._events

    @property
    def token_ids(self) -> list[int]:
        return [event.token_id for event in self._events]

    @property
    def token_times(self) -> list[float]:
        """The token times from the worker's timestamps, which batched sending does not distort."""
        offset_s = next((first.received_s - first.time_s for first in self._events), 0)
        return [offset_s + event.time_s for event in self._events]

    @property
    def has_ended(self) -> bool:
        return self._end.done()

    @property
    def is_paused(self) -> bool:
        """Whether the backend waits for the consumer to catch up."""
        unread = len(self._chunks) + self._unacknowledged
        return not self.has_ended and unread >= STREAM_WINDOW_CHUNKS

    def _usage(self) -> Usage:
        end, round_trip_s = self._end.result()
        times = [event.time_s for event in self._events]
        decoding_s = times[-1] - times[0] if times else 0
        is_cut_short = self.dropped_tokens and end.reason != "error"
        return Usage(
            prompt_tokens=len(self.prompt_ids),
            completion_tokens=len(times),
            finish_reason="cancelled" if is_cut_short else end.reason,
            ttft_s=times[0] if times else None,
            decode_tok_s=(len(times) - 1) / decoding_s if decoding_s > 0 else None,
            ttfr_s=min(self.accepted_s, self._events[0].received_s) if times else None,
            queued_s=end.queued_s,
            device_s=end.device_s,
            round_trip_s=round_trip_s,
            transport_s=max(0.0, round_trip_s - end.worker_s),
        )

    async def __aexit__(self, *error: object) -> None:
        is_interrupted = isinstance(error[1], KeyboardInterrupt | asyncio.CancelledError)
        if (self._chunks or not self.has_ended) and self._worker.is_usable:
            # A cancel that fails must not turn Ctrl-C into a FAIL and let the run go on.
            with suppress(WorkerError) if is_interrupted else nullcontext():
                await self.cancel()

    async def __anext__(self) -> TokenEvent:
        while not self._chunks:
            if self.has_ended or self.epoch:
                self._raise_if_failed()
                raise StopAsyncIteration
            if self._arrival.done():
                self._arrival = asyncio.Future()
            await self._worker.wait(
                self._arrival, "make progress", before_blame=self._check_not_starved
            )
        tokens, received_s = self._chunks[0]
        token, time_s = tokens.popleft()
        if not tokens:
            self._chunks.popleft()
            self._acknowledge()
        text = self._text.step(token, is_last=self.has_ended and not self._chunks)
        event = TokenEvent(token, text, len(self._events), time_s, received_s, self.epoch)
        self._events.append(event)
        return event

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the worker from sending more chunks, as if the consumer were slow."""
        self._worker.notify(Acknowledge(self.id, -STREAM_WINDOW_CHUNKS))
        try:
            yield
        finally:
            self._worker.notify(Acknowledge(self.id, STREAM_WINDOW_CHUNKS))

    async def cancel(self) -> None:
        """Stop delivering tokens, and wait until the backend confirms that it has stopped."""
        if not self.epoch:
            self.epoch += 1
            self.dropped_tokens += sum(len(tokens) for tokens, _ in self._chunks)
            self._chunks.clear()
            self._wake_consumer()
            if not self.has_ended:
                await self._worker.call(Cancel(self.id, self.epoch))
        await self._worker.wait(self._end, "stop a cancelled request", "cancel_timeout")
        self._raise_if_failed()

    def receive(self, chunk: Chunk) -> None:
        """Accept a chunk from the worker. Only the engine calls this method."""
        elapsed_s = time.perf_counter() - self.submitted_at
        if self.has_ended:
            self.late_tokens += len(chunk.tokens)
            return
        if chunk.epoch != self.epoch:
            self.dropped_tokens += len(chunk.tokens)
        elif self.epoch:  # The worker sent these tokens after it received the cancel.
            self.late_tokens += len(chunk.tokens)
        elif chunk.tokens:
            # The chunk that ends a stream is sent even when the window is full.
            if len(self._chunks) > STREAM_WINDOW_CHUNKS or len(chunk.tokens) > MAX_CHUNK_TOKENS:
                raise ProtocolError("more tokens than the stream's window allows")
            self._chunks.append((deque(chunk.tokens), elapsed_s))
        if chunk.end:
            self._end.set_result((chunk.end, elapsed_s))
        self._wake_consumer()

    def _wake_consumer(self) -> None:
        if not self._arrival.done():
            self._arrival.set_result(None)

    def _acknowledge(self) -> None:
        self._unacknowledged += 1
        if self._unacknowledged >= _CHUNKS_TO_ACKNOWLEDGE:
            self._worker.notify(Acknowledge(self.id, self._unacknowledged))
            self._unacknowledged = 0

    def _raise_if_failed(self) -> None:
        if self.has_ended and (end := self._end.result()[0]).reason == "error":
            raise WorkerError(f"{self._worker.route.name}: the request failed: {end.error}")
