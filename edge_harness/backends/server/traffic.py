"""Count our own requests to a server, to tell them from the load of other clients."""

from dataclasses import dataclass

from .streaming.stream import ServerStream


@dataclass(frozen=True)
class Traffic:
    """Our requests so far. It is immutable, because the gate's thread reads it."""

    started: int = 0
    in_flight: int = 0
    abandoned: int = 0
    """Requests that were cancelled or failed. The server may have made more tokens than came."""
    tokens: int = 0
    """All the tokens that have arrived."""
    finished_tokens: int = 0
    """The tokens of the requests that ran to their end."""
    most_tokens: int = 0
    """The most that the server can have generated for us. An unfinished request counts in full."""
    prompt_tokens: int = 0
    """The prompt tokens of the ended requests, as the server counts them."""


class TrafficCounter:
    def __init__(self) -> None:
        self.total = Traffic()
        """It leaves out the tokens of the requests in flight."""

    def add(self, stream: ServerStream) -> None:
        self._increase(started=1, in_flight=1, most_tokens=stream.max_tokens)
        stream.task.add_done_callback(lambda _: self._note_end(stream))

    def _note_end(self, stream: ServerStream) -> None:
        finished = stream.usage.completion_tokens if stream.is_whole else 0
        self._increase(
            in_flight=-1,
            abandoned=not stream.is_whole,
            tokens=finished or stream.transcript.live_tokens,
            finished_tokens=finished,
            most_tokens=finished - stream.max_tokens if stream.is_whole else 0,
            prompt_tokens=stream.prefilled_tokens or len(stream.prompt_ids),
        )

    def _increase(self, **steps: int) -> None:
        self.total = Traffic(
            **{name: count + steps.get(name, 0) for name, count in vars(self.total).items()}
        )
