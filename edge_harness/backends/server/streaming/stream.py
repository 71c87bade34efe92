"""A request's token stream from a server."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, Self

import aiohttp

from ....sessions.stream import TokenEvent, TokenStream, Usage
from ..http import NETWORK_ERRORS, ServerError, TooManyFiles, describe_failure, is_out_of_files
from .events import BrokenStream, RejectedRequest, Transcript
from .tap import Tap
from .timing import Arrival, arrivals, decode_rate, spread, token_times, was_buffered

UNKNOWN_TOKEN = -1

Send = Callable[[Callable[[], None]], Coroutine[Any, Any, aiohttp.ClientResponse]]
"""A function that sends the request, and calls its argument just before each attempt."""
Check = Callable[[Transcript], Coroutine[Any, Any, str | None]]
"""A function that returns why a completed request's counts cannot be trusted, or None."""

_NO_COUNT = "The server sent no token count, and a chunk can hold several tokens."
_BUFFERED = (
    "The first tokens arrived all at once after a wait, so the server's speed is unknown. "
    "Turn off buffering in any proxy, or use the direct --url."
)


class ServerStream(TokenStream):
    """The tokens of one request to a server.

    A chunk without a token count becomes one event, with the id UNKNOWN_TOKEN. `usage` and
    `token_times` always count tokens, not events.
    """

    def __init__(
        self,
        name: str,
        send: Send,
        check: Check,
        prompt_ids: list[int],
        transcript: Transcript,
        timeout_s: float,
    ) -> None:
        super().__init__(prompt_ids, transcript.max_tokens)
        self._transcript = transcript
        self.failure: str | None = None
        self._disagreement: str | None = None
        self._is_out_of_files = False
        self._received_s: float | None = None
        self._name, self._timeout_s = name, timeout_s
        self._events: list[TokenEvent] = []
        self._pieces_taken = self._delivered = 0
        self._is_read = False
        self._round_trip_s: float | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._tap: Tap | None = None
        self._loop = asyncio.get_running_loop()
        self._watchdog = self._loop.call_later(timeout_s, self._check_progress)
        self.task = self._loop.create_task(self._read(send, check))
        self.task.add_done_callback(self._end)

    @property
    def transcript(self) -> Transcript:
        """Everything that has arrived so far, whether or not the consumer has read it."""
        if self._tap:
            self._tap.flush()
        return self._transcript

    @property
    def events(self) -> list[TokenEvent]:
        if self._is_read:
            self._delivered = self._make_events()
        return self._events[: self._delivered]

    @property
    def token_ids(self) -> list[int] | None:
        """The token ids, or None unless the server gave an id for every token that it counted."""
        ids = [event.token_id for event in self.events]
        is_short = self.is_complete and len(ids) != self._reported_tokens(len(ids))
        return None if is_short or UNKNOWN_TOKEN in ids else ids

    @property
    def has_ended(self) -> bool:
        return self._round_trip_s is not None

    @property
    def is_complete(self) -> bool:
        return self.has_ended and not self.failure and not self.task.cancelled()

    @property
    def token_times(self) -> list[float]:
        return token_times(self._arrivals)

    @property
    def prefilled_tokens(self) -> int | None:
        return self.transcript.evaluated_prompt_tokens or self.transcript.usage.prompt_tokens

    def _usage(self) -> Usage:
        arrived, sent = self._arrivals, self.transcript
        tokens = sum(count for _, count in arrived)
        miscount = self._disagreement or self._miscount(tokens)
        why_untimed = miscount or (_BUFFERED if was_buffered(arrived) else None)
        reason = (
            sent.finish_reason if self.is_complete else "error" if self.failure else "cancelled"
        )
        details, timed = sent.usage.prompt_tokens_details, [] if self.failure else arrived
        return Usage(
            prompt_tokens=sent.usage.prompt_tokens or len(self.prompt_ids) or None,
            completion_tokens=self._reported_tokens(tokens)
            if arrived and self.is_complete
            else tokens,
            finish_reason=str(reason),
            ttft_s=timed[0][0] if timed else None,
            decode_tok_s=None if why_untimed else decode_rate(timed),
            ttfr_s=None if self.failure else sent.first_response_s,
            round_trip_s=self._round_trip_s or 0.0,
            cached_tokens=details.cached_tokens if details else None,
            count_is_exact=not miscount,
            why_untimed=why_untimed,
        )

    def _miscount(self, tokens: int) -> str | None:
        """Return why the number of tokens that arrived is not certain, or None."""
        claimed = self.transcript.usage.completion_tokens
        if any(piece.tokens is None for piece in self.transcript.pieces if piece.text):
            return _NO_COUNT if claimed is None and tokens != self.max_tokens else None
        if self.is_complete and claimed not in (None, tokens):
            return f"The server counted {claimed} tokens, but its chunks have {tokens}."
        return None

    async def __aexit__(self, *_: object) -> None:
        if not self.has_ended or self._make_events() > self._delivered:
            await self.cancel()

    async def __anext__(self) -> TokenEvent:
        while not (self.epoch or self._is_read):
            if self._make_events() > self._delivered:
                self._delivered += 1
                return self._events[self._delivered - 1]
            if self.has_ended:
                break
            if self._tap:
                self._tap.is_urgent = True
            self._arrival = self._arrival or self._loop.create_future()
            await asyncio.wait([self._arrival])
        if not self.epoch:
            self._raise_if_failed()
        raise StopAsyncIteration

    async def finish(self) -> Self:
        """Read the stream to its end. This uses less CPU than iterating over each token."""
        if self._tap:
            self._tap.is_urgent = False
        await asyncio.wait([self.task])
        if not self.epoch:
            self._is_read = True
            self._raise_if_failed()
        return self

    async def cancel(self) -> None:
        """Stop delivering tokens and disconnect. Only the server's metrics show if it stops."""
        if not (self.epoch or self._is_read):
            self.dropped_tokens = self._make_events() - self._delivered
            self.epoch += 1
            self.task.cancel()
        await asyncio.wait([self.task])

    @property
    def _arrivals(self) -> list[Arrival]:
        total = None if self._disagreement else self.transcript.usage.completion_tokens
        return arrivals(self.transcript.pieces, total)

    def _reported_tokens(self, default: int) -> int:
        reported = self.transcript.usage.completion_tokens
        return default if reported is None else reported

    def _make_events(self) -> int:
        """Convert newly arrived pieces to events, and return the total number of events."""
        events, pieces = self._events, self.transcript.pieces
        for time_s, text, tokens, ids, is_last in pieces[self._pieces_taken :]:
            if not (text or tokens) and (is_last or not events):
                continue
            if not ids or len(ids) != (tokens or 1):
                ids = [UNKNOWN_TOKEN] * (tokens or 1)
            if len(ids) > 1:
                times = spread(events[-1].time_s if events else time_s, time_s, len(ids))
                for token, chosen_s in zip(ids[:-1], times, strict=False):
                    events.append(TokenEvent(token, "", len(events), chosen_s, time_s, 0))
            events.append(TokenEvent(ids[-1], text, len(events), time_s, time_s, 0))
        self._pieces_taken = len(pieces)
        return len(events)

    async def _read(self, send: Send, check: Check) -> None:
        try:
            with closing(await send(self._restart_clock)) as response:
                self._tap = Tap(response, self._take)
                self._tap.is_urgent = self._arrival is not None
                self._tap.flush()
                await self._tap.ended
            self._received_s = time.perf_counter() - self.submitted_at
            self._transcript.end(self._received_s)
            self._watchdog.cancel()
            self._disagreement = await check(self._transcript)
        except BrokenStream as error:
            self.failure, self.was_rejected = str(error), isinstance(error, RejectedRequest)
        except NETWORK_ERRORS as error:
            self.failure, self._is_out_of_files = describe_failure(error), is_out_of_files(error)

    def _take(self, data: bytes, at: float) -> bool:
        self._transcript.feed(data, at - self.submitted_at)
        self._wake_consumer()
        return self._transcript.is_done

    def _restart_clock(self) -> None:
        self.submitted_at = time.perf_counter()

    def _check_progress(self) -> None:
        pieces = self.transcript.pieces
        quiet_s = time.perf_counter() - self.submitted_at - (pieces[-1].time_s if pieces else 0)
        if quiet_s < self._timeout_s:
            self._watchdog = self._loop.call_later(self._timeout_s - quiet_s, self._check_progress)
        else:
            self.failure = f"no token arrived within --call-timeout ({self._timeout_s:g} s)"
            self.task.cancel()

    def _end(self, task: "asyncio.Task[None]") -> None:
        self._round_trip_s = self._received_s or time.perf_counter() - self.submitted_at
        self._watchdog.cancel()
        self._tap = None
        if not task.cancelled() and task.exception():
            self.failure = repr(task.exception())
        self._wake_consumer()

    def _wake_consumer(self) -> None:
        if self._arrival:
            self._arrival.set_result(None)
            self._arrival = None

    def _raise_if_failed(self) -> None:
        if self._is_out_of_files:
            raise TooManyFiles(f"A request could not be sent: {self.failure}")
        if self.failure:
            raise ServerError(f"{self._name}: the request failed: {self.failure}")
