"""An account of our requests to a server that the gate's thread may read.

An engine's own `traffic` looks into its streams, which only its event loop may do.
"""

from dataclasses import replace

from .session import ServerEngine, Traffic
from .streaming.stream import ServerStream


class OwnRequests:
    def __init__(self) -> None:
        self.traffic = Traffic()
        """Replaced whole as a request starts or ends. One in flight counts in full."""
        self._ended = Traffic()
        self._in_flight = self._promised_tokens = 0

    def follow(self, engine: ServerEngine) -> None:
        """Count each request that the engine makes from now on."""
        engine.observers.add(self._start)

    def _start(self, stream: ServerStream) -> None:
        self._count(stream, +1)
        stream.task.add_done_callback(lambda _: self._end(stream))

    def _end(self, stream: ServerStream) -> None:
        self._ended = self._ended.plus(stream)
        self._count(stream, -1)

    def _count(self, stream: ServerStream, sign: int) -> None:
        self._in_flight += sign
        self._promised_tokens += sign * stream.max_tokens
        self.traffic = replace(
            self._ended,
            started=self._ended.started + self._in_flight,
            in_flight=self._in_flight,
            most_tokens=self._ended.most_tokens + self._promised_tokens,
        )
