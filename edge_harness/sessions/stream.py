"""One request's tokens, as its consumer receives them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from ..client.worker import Worker
from ..errors import WorkerError
from ..models.tokenizer import TextStream
from ..worker.wire.calls import Acknowledge, Cancel
from ..worker.wire.messages import Chunk, End
from ..worker.wire.protocol import MAX_CHUNK_TOKENS, STREAM_WINDOW_CHUNKS, ProtocolError

# Each acknowledgement wakes a thread in the worker, which costs the decode loop a moment.
_CHUNKS_TO_ACKNOWLEDGE = STREAM_WINDOW_CHUNKS // 2


@dataclass(frozen=True, slots=True)
class TokenEvent:
    token_id: int
    text: str
    """The characters that this token completes. It can be empty."""
    index: int
    time_s: float
    """When the worker chose it, in seconds since the worker received the request."""
    received_s: float
    """When it reached this process, in seconds since the request was submitted."""
    epoch: int


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    """The tokens that were delivered."""
    finish_reason: str
    ttft_s: float | None
    decode_tok_s: float | None
    """The tokens after the first, over the time from the first to the last."""
    queued_s: float | None
    device_s: float
    """Time inside the runtime's calls for this request."""
    round_trip_s: float
    transport_s: float
    """The part of the round trip that was spent outside the worker."""


class TokenStream:
    """An async iterator of TokenEvent. Leaving `async with` early cancels the request."""

    def __init__(
        self,
        worker: Worker,
        number: int,
        prompt: list[int],
        text: TextStream,
        check_not_starved: Callable[[], None],
    ) -> None:
        self.id, self.prompt_ids = number, prompt
        self.epoch = 0
        self.events: list[TokenEvent] = []
        """What the consumer has received so far."""
        self.dropped_tokens = 0
        """Tokens that were on their way when the request was cancelled."""
        self.late_tokens = 0
        """Tokens that the backend sent after it had said that the request was over."""
        self._worker, self._text, self._check_not_starved = worker, text, check_not_starved
        self._submitted_at = time.perf_counter()
        self._chunks: deque[tuple[deque[tuple[int, float]], float]] = deque()
        self._unacknowledged = 0
        self._arrival: asyncio.Future[None] = asyncio.Future()
        self._end: asyncio.Future[tuple[End, float]] = asyncio.Future()

    @property
    def token_ids(self) -> list[int]:
        return [event.token_id for event in self.events]

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events)

    @property
    def has_ended(self) -> bool:
        """Whether the backend has finished with it. Events may still wait to be read."""
        return self._end.done()

    @property
    def is_paused(self) -> bool:
        """Whether the backend waits for the consumer to catch up."""
        return (
            not self.has_ended and len(self._chunks) + self._unacknowledged >= STREAM_WINDOW_CHUNKS
        )

    @property
    def usage(self) -> Usage:
        """The request's counts and times, once it has ended."""
        if not self.has_ended:
            raise RuntimeError("A stream has no usage until it is read to its end or cancelled.")
        end, round_trip_s = self._end.result()
        times = [event.time_s for event in self.events]
        decoding_s = times[-1] - times[0] if times else 0
        is_cut_short = self.dropped_tokens and end.reason != "error"
        return Usage(
            prompt_tokens=len(self.prompt_ids),
            completion_tokens=len(times),
            finish_reason="cancelled" if is_cut_short else end.reason,
            ttft_s=times[0] if times else None,
            decode_tok_s=(len(times) - 1) / decoding_s if decoding_s > 0 else None,
            queued_s=end.queued_s,
            device_s=end.device_s,
            round_trip_s=round_trip_s,
            transport_s=max(0.0, round_trip_s - end.worker_s),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if (self._chunks or not self.has_ended) and self._worker.is_usable:
            await self.cancel()

    def __aiter__(self) -> Self:
        return self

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
        event = TokenEvent(token, text, len(self.events), time_s, received_s, self.epoch)
        self.events.append(event)
        return event

    async def finish(self) -> Self:
        """Read the stream to its end."""
        async for _ in self:
            pass
        return self

    async def cancel(self) -> None:
        """Deliver nothing more, and wait until the backend says that it has stopped."""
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
        """Take a chunk from the worker. This is for the engine, not for consumers."""
        elapsed_s = time.perf_counter() - self._submitted_at
        if self.has_ended:
            self.late_tokens += len(chunk.tokens)
            return
        if chunk.epoch != self.epoch:
            self.dropped_tokens += len(chunk.tokens)
        elif self.epoch:  # The worker knew of the cancel when it sent these.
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
