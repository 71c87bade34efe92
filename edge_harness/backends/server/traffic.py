"""Count our own requests to a server, to tell them from the load of other clients."""

from dataclasses import dataclass, replace
from typing import Self

from .streaming.stream import ServerStream


@dataclass(frozen=True)
class Traffic:
    """Our requests so far. It is immutable, because the gate's thread reads it."""

    started: int = 0
    in_flight: int = 0
    abandoned: int = 0
    """Requests that were cancelled or failed. The server may have made more tokens than came."""
    finished_tokens: int = 0
    """The tokens of the requests that ran to their end."""
    most_tokens: int = 0
    """The most that the server can have generated for us. An unfinished request counts in full."""
    prompt_tokens: int = 0
    """The prompt tokens of the ended requests, as the server counts them."""

    def after_start(self, stream: ServerStream) -> Self:
        return replace(
            self,
            started=self.started + 1,
            in_flight=self.in_flight + 1,
            most_tokens=self.most_tokens + stream.max_tokens,
        )

    def after_end(self, stream: ServerStream) -> Self:
        tokens = stream.usage.completion_tokens if stream.is_whole else 0
        return replace(
            self,
            in_flight=self.in_flight - 1,
            abandoned=self.abandoned + (not stream.is_whole),
            finished_tokens=self.finished_tokens + tokens,
            most_tokens=self.most_tokens + (tokens - stream.max_tokens) * stream.is_whole,
            prompt_tokens=self.prompt_tokens + (stream.prefilled_tokens or len(stream.prompt_ids)),
        )
