"""The worker's end of the socket."""

import socket
import threading
import time
from collections.abc import Iterator

from .protocol import FrameReader, Message, encode

# WSL forwards a newly opened port only after a short delay, so retry for this long.
_CONNECT_TIMEOUT_S = 3.0


class Link:
    def __init__(self, host: str, port: int) -> None:
        self._socket = connect(host, port)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        frame = encode(message)
        with self._sending:
            self._socket.sendall(frame)

    def messages(self) -> Iterator[Message]:
        """Yield the controller's messages until the controller closes the connection."""
        reader = FrameReader()
        while data := self._socket.recv(1 << 16):
            reader.feed(data)
            yield from iter(reader.next_message, None)


def connect(host: str, port: int) -> socket.socket:
    deadline = time.monotonic() + _CONNECT_TIMEOUT_S
    while True:
        try:
            connection = socket.create_connection((host, port), timeout=_CONNECT_TIMEOUT_S)
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
        except OSError as error:
            if time.monotonic() > deadline:
                raise SystemExit(
                    f"The worker cannot reach the controller at {host}:{port} ({error}). "
                    "If Windows cannot reach WSL's loopback, pass --worker-address auto."
                ) from None
            time.sleep(0.1)
