"""Timestamp a response's bytes as they arrive, and parse them later in batches.

Parsing after each token costs several times more, because the CPU caches are cold each time the
client wakes. The delay does not affect the timestamps.
"""

import asyncio
import itertools
import time
from collections.abc import Callable

import aiohttp

_BATCH = 16
_BODY_END = b"0\r\n\r\n"  # The last chunk of a chunked HTTP body.
_BUFFER_BYTES = 1 << 14
# Staggers the batches, so that concurrent streams do not all parse at the same token.
_PHASES = itertools.count()


class Tap(asyncio.BufferedProtocol):
    """A protocol between the socket and aiohttp. All HTTP parsing stays in aiohttp."""

    def __init__(
        self, response: aiohttp.ClientResponse, take: Callable[[bytes, float], bool]
    ) -> None:
        """Pass each part of the body and its time to `take`, which returns True at the end."""
        self.is_urgent = False
        """Whether a consumer is waiting for the next token, so parsing must not be delayed."""
        self.ended: asyncio.Future[None] = asyncio.Future()
        self._body, self._take = response.content, take
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._stamped: list[tuple[bytes, float]] = [(b"", time.perf_counter())]
        self._reads_left = 1 + next(_PHASES) % _BATCH
        transport = response.connection and response.connection.transport
        self._http = transport.get_protocol() if transport else None
        if transport:
            transport.set_protocol(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = self._buffer[:nbytes].tobytes()
        self._stamped.append((data, time.perf_counter()))
        self._reads_left -= 1
        if not self._reads_left or self.is_urgent or b"[DONE]" in data or data.endswith(_BODY_END):
            self._reads_left = _BATCH
            # Let other streams take their timestamps first.
            self.ended.get_loop().call_soon(self.flush)

    def connection_lost(self, exc: Exception | None) -> None:
        self.flush()
        if self._http is not None:
            self._http.connection_lost(exc)
        self._stamped.append((b"", time.perf_counter()))
        self.flush()

    def flush(self) -> None:
        stamped, self._stamped = self._stamped, []
        if self.ended.done():
            return
        try:
            is_over = any(self._parse(data, at) for data, at in stamped)
        except Exception as error:
            self.ended.set_exception(error)
            # Mark the exception as retrieved, because a cancelled request never reads it.
            self.ended.exception()
        else:
            if is_over:
                self.ended.set_result(None)

    def _parse(self, data: bytes, at: float) -> bool:
        if data and isinstance(self._http, asyncio.Protocol):
            self._http.data_received(data)
        while part := self._body.read_nowait():
            if self._take(part, at):
                return True
        return self._body.at_eof()
