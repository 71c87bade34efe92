"""One request's tokens, as its consumer receives them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

UNKNOWN_FINISH = "unknown"
"""The finish reason of a stream that a server ended early with `[DONE]` alone."""


@dataclass(frozen=True, slots=True)
class TokenEvent:
    """One generated token, with its text and timing."""

    token_id: int
    text: str
    """The characters that this token completes. The text can be empty."""
    index: int
    time_s: float
    """When the worker generated the token, in seconds since the worker received the request."""
    received_s: float
    """When the token reached this process, in seconds since the request was submitted."""
    epoch: int


@dataclass(frozen=True)
class Usage:
    """A request's counts and times. A value that the backend does not report is None."""

    prompt_tokens: int | None
    completion_tokens: int
    """The tokens that were delivered."""
    finish_reason: str
    ttft_s: float | None
    decode_tok_s: float | None
    """The number of tokens after the first chunk, divided by the time from it to the last."""
    round_trip_s: float
    ttfr_s: float | None
    """The time to the backend's first response, which need not contain a token."""
    queued_s: float | None = None
    device_s: float | None = None
    """The time inside the runtime's calls for this request."""
    transport_s: float | None = None
    """The part of the round trip that was spent outside the worker."""
    cached_tokens: int | None = None
    count_is_exact: bool = True
    """False if a server gave no count, or a count that its token ids or its text contradict."""
    why_untimed: str | None = None
    """The reason why a server's request gives no speed, or None."""

    @property
    def may_have_more_tokens(self) -> bool:
        """Whether the request may have reached `max_tokens`, even if the count is lower."""
        return not self.count_is_exact and self.finish_reason in ("length", UNKNOWN_FINISH)


class TokenStream(ABC):
    """An async iterator of TokenEvent. Leaving `async with` early cancels the request."""

    def __init__(self, prompt_ids: list[int], max_tokens: int) -> None:
        self.prompt_ids, self.max_tokens = prompt_ids, max_tokens
        self.submitted_at = time.perf_counter()
        self.epoch = 0
        self.was_rejected = False
        """Whether a server answered that it does not support such a request."""
        self.dropped_tokens = 0
        """Tokens that were not yet delivered when the request was cancelled."""
        self.late_tokens = 0
        """Tokens that the backend sent after it reported the end of the request."""

    @property
    @abstractmethod
    def events(self) -> list[TokenEvent]:
        """The events that the consumer has received so far."""

    @property
    @abstractmethod
    def token_ids(self) -> list[int] | None:
        """The events' ids. None unless the backend gave the id of every token."""

    @property
    @abstractmethod
    def token_times(self) -> list[float]:
        """The time of each token so far, in seconds since `submitted_at`."""

    @property
    @abstractmethod
    def has_ended(self) -> bool:
        """Whether the backend has finished with the request. Events may still wait to be read."""

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events)

    @property
    def prefilled_tokens(self) -> int | None:
        """The number of prompt tokens that the backend computed, if known."""
        return len(self.prompt_ids)

    @property
    def usage(self) -> Usage:
        """The request's counts and times. Available after the request has ended."""
        if not self.has_ended:
            raise RuntimeError(
                "The stream has no usage yet. Read it to its end or cancel it first."
            )
        return self._usage()

    async def __aenter__(self) -> Self:
        return self

    @abstractmethod
    async def __aexit__(self, *_: object) -> None: ...

    def __aiter__(self) -> Self:
        return self

    @abstractmethod
    async def __anext__(self) -> TokenEvent: ...

    async def finish(self) -> Self:
        """Read the stream to its end."""
        async for _ in self:
            pass
        return self

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Tell the backend that the consumer has fallen behind, if the backend has flow control."""
        yield

    @abstractmethod
    async def cancel(self) -> None:
        """Stop delivering tokens, and tell the backend to stop."""

    @abstractmethod
    def _usage(self) -> Usage: ...
