"""Under --ssh, the board's link to the laptop: the host where the user typed the command.

The laptop downloads, exports and runs references for the board. remote/requests/ answers there.
"""

import asyncio
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ..errors import BadInput, HarnessError, Refusal, Refused, Unverified, WorkerError
from ..worker.wire.protocol import to_json

LINK_VARIABLE = "EDGE_HARNESS_LAPTOP"
ERROR_TYPES = (BadInput, Unverified, WorkerError, HarnessError)

_MAX_REPLY_BYTES = 1 << 30


class LaptopGone(KeyboardInterrupt):
    """The connection is lost. That interrupts the run, so that no test is blamed for it."""


@dataclass
class _Contact:
    port: int = 0
    token: str = ""
    host_name: str = ""
    board_python: str | None = None
    clock_offset_s: float = 0
    """The laptop's time, minus this host's monotonic clock, which NTP cannot step."""


_contact = _Contact()


def attach() -> list[dict[str, Any]]:
    """Contact the laptop, and from now on interrupt this process if the connection ends.

    Return the settings that choose a route, for each part of the command.
    """
    port, _, _contact.token = os.environ.pop(LINK_VARIABLE).partition(":")
    _contact.port = int(port)
    lifeline = _connect()
    hello = _exchange(lifeline, "hello", {})
    _contact.host_name, _contact.board_python = hello["host_name"], hello["board_python"]
    _contact.clock_offset_s = hello["time"] - time.monotonic()
    threading.Thread(target=_interrupt_at_end, args=(lifeline,), daemon=True).start()
    return list(hello["route_choices"])


def is_attached() -> bool:
    return bool(_contact.port)


def host_name() -> str:
    """Return this host's name in records. Boards often share a hostname, but not an SSH name."""
    return _contact.host_name or socket.gethostname()


def board_python() -> str | None:
    """Return the board's own Python, which may have a vendor's runtime."""
    return _contact.board_python


def now() -> datetime:
    """Return the time for records. A board may have no clock battery, so it uses the laptop's."""
    if not is_attached():
        return datetime.now(UTC)
    return datetime.fromtimestamp(time.monotonic() + _contact.clock_offset_s, UTC)


def ask(request: str, **arguments: Any) -> Any:
    """Return the laptop's answer, or raise the error that it met."""
    with _connect() as connection:
        return _exchange(connection, request, arguments)


async def ask_async(request: str, **arguments: Any) -> Any:
    """Do what `ask` does, without blocking the event loop."""
    reader, writer = await asyncio.open_connection(sock=_connect(), limit=_MAX_REPLY_BYTES)
    line = b""
    with closing(writer), suppress(OSError):
        writer.write(_encode(request, arguments))
        line = await reader.readline()
    return _decode(line)


def _connect() -> socket.socket:
    try:
        connection = socket.create_connection(("127.0.0.1", _contact.port))
        connection.sendall(f"{_contact.token}\n".encode())
    except OSError:
        raise LaptopGone from None
    return connection


def _exchange(connection: socket.socket, request: str, arguments: dict[str, Any]) -> Any:
    line = b""
    with suppress(OSError), connection.makefile("rb") as reader:
        connection.sendall(_encode(request, arguments))
        line = reader.readline()
    return _decode(line)


def _encode(request: str, arguments: dict[str, Any]) -> bytes:
    return f"{to_json([request, arguments])}\n".encode()


def _decode(line: bytes) -> Any:
    if not line.endswith(b"\n"):
        raise LaptopGone
    reply = json.loads(line)
    if "refusals" in reply:
        raise Refused(*(Refusal(**each) for each in reply["refusals"]))
    if "error" in reply:
        kinds = {kind.__name__: kind for kind in ERROR_TYPES}
        raise kinds.get(reply["error"], RuntimeError)(reply["message"])
    return reply["value"]


def _interrupt_at_end(lifeline: socket.socket) -> None:
    with suppress(OSError):
        lifeline.recv(1)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGTERM)
