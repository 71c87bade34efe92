"""The port that a new worker connects back to. Only the holder of the token gets through."""

import asyncio
import hmac
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from ..errors import BadInput
from ..worker.wire.calls import Connect
from ..worker.wire.protocol import FrameReader, Message, ProtocolError

_MAX_HELLO_BYTES = 64 << 10


@dataclass(frozen=True)
class Arrival:
    socket: socket.socket
    hello: Message


@dataclass(frozen=True)
class Invitation:
    ticket: Connect
    """Where to connect, and the token to show."""
    accepted: asyncio.Future[Arrival]
    turned_away: list[str]
    """What the latest visitor sent that was no hello. It may have been the worker."""


@asynccontextmanager
async def invite(address: str) -> AsyncIterator[Invitation]:
    token, loop = secrets.token_hex(32), asyncio.get_running_loop()
    accepted: asyncio.Future[Arrival] = loop.create_future()
    tasks: list[asyncio.Task[None]] = []
    turned_away: list[str] = []

    async def greet(visitor: socket.socket) -> None:
        with ExitStack() as unless_welcome:
            unless_welcome.enter_context(visitor)
            try:
                hello = await _first_message(visitor)
            except ProtocolError as error:
                turned_away[:] = [str(error)]
                return
            if hmac.compare_digest(ascii(hello.get("token")), ascii(token)) and not accepted.done():
                visitor.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                accepted.set_result(Arrival(visitor, hello))
                unless_welcome.pop_all()

    async def accept() -> None:
        while True:
            with suppress(ConnectionError):
                tasks.append(asyncio.create_task(greet((await loop.sock_accept(server))[0])))

    try:
        server = socket.create_server((_towards_gateway() if address == "auto" else address, 0))
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(
            f"Cannot listen on {address} ({error}). Give --worker-address one of this host's own."
        ) from None
    with server:
        server.setblocking(False)
        tasks.append(asyncio.create_task(accept()))
        host, port = server.getsockname()
        try:
            yield Invitation(Connect(host, port, token), accepted, turned_away)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _first_message(visitor: socket.socket) -> Message:
    """A worker sends nothing after its hello until it is asked, so no byte is lost here."""
    frames = FrameReader(_MAX_HELLO_BYTES)
    with suppress(OSError):
        while data := await asyncio.get_running_loop().sock_recv(visitor, _MAX_HELLO_BYTES):
            frames.feed(data)
            if (message := frames.next_message()) is not None:
                return message
    return {}


def _towards_gateway() -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        # Connecting a datagram socket sends nothing: it only picks the route, here the default.
        probe.connect(("192.0.2.1", 9))
        return str(probe.getsockname()[0])
