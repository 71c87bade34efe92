"""Count the harness's requests to a server, to tell them from other clients' load."""

from dataclasses import dataclass

from .streaming.stream import ServerStream


@dataclass(frozen=True)
class Traffic:
    """The harness's requests so far. Immutable, because the gate's thread reads the counts."""

    started: int = 0
    in_flight: int = 0
    abandoned: int = 0
    """Cancelled or failed requests. The server may have generated more tokens than arrived."""
    tokens: int = 0
    """All the tokens that have arrived."""
    finished_tokens: int = 0
    """The tokens of the requests that ran to their end."""
    most_tokens: int = 0
    """An upper bound on the generated tokens. An unfinished request counts as its `max_tokens`."""
    prompt_tokens: int = 0
    """The prompt tokens of the ended requests, as the server counts them."""


class TrafficCounter:
    def __init__(self) -> None:
        self.total = Traffic()
        """The totals. `tokens` leaves out the requests that are in flight."""

    def add(self, stream: ServerStream) -> None:
        self._increase(started=1, in_flight=1, most_tokens=stream.max_tokens)
        stream.task.add_done_callback(lambda _: self._count_end(stream))

    def _count_end(self, stream: ServerStream) -> None:
        finished = stream.usage.completion_tokens if stream.is_complete else 0
        self._increase(
            in_flight=-1,
            abandoned=not stream.is_complete,
            tokens=finished or stream.transcript.live_tokens,
            finished_tokens=finished,
            most_tokens=finished - stream.max_tokens if stream.is_complete else 0,
            prompt_tokens=stream.prefilled_tokens or len(stream.prompt_ids),
        )

    def _increase(self, **steps: int) -> None:
        counts = {name: count + steps.get(name, 0) for name, count in vars(self.total).items()}
        self.total = Traffic(**counts)
