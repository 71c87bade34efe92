"""Stamp a response's bytes as they come, and parse them later, in batches.

A client that wakes for each token finds its caches cold, so parsing there and then costs several
times as much. The stamps lose nothing by the wait.
"""

import asyncio
import itertools
import time
from collections.abc import Callable

import aiohttp

_BATCH = 16
_BUFFER_BYTES = 1 << 14
_PHASES = itertools.count()  # Streams that run in step must not all parse at the same token.


class Tap(asyncio.BufferedProtocol):
    """Stands between the socket and aiohttp, which still does all the HTTP."""

    def __init__(
        self, response: aiohttp.ClientResponse, take: Callable[[bytes, float], bool]
    ) -> None:
        """`take` gets each part of the body with its time, and says whether that was the last."""
        self.is_urgent = False
        """Whether someone waits for the very next token."""
        self.ended: asyncio.Future[None] = asyncio.Future()
        self._body, self._take = response.content, take
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._stamped: list[tuple[bytes, float]] = [(b"", time.perf_counter())]
        self._room = 1 + next(_PHASES) % _BATCH
        transport = response.connection and response.connection.transport
        self._http = transport.get_protocol() if transport else None
        if transport:
            transport.set_protocol(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = self._buffer[:nbytes].tobytes()
        self._stamped.append((data, time.perf_counter()))
        self._room -= 1
        if not self._room or self.is_urgent or b"[DONE]" in data or data.endswith(b"\n0\r\n\r\n"):
            self._room = _BATCH
            self.ended.get_loop().call_soon(self.flush)  # Other streams get their stamps first.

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
            self.ended.exception()  # A cancel may come first, and then nobody asks.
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
