"""The port that a new worker connects to. A connection must present the secret token."""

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
class WorkerConnection:
    socket: socket.socket
    hello: Message


@dataclass(frozen=True)
class WorkerListener:
    connect: Connect
    """The host, port and token that the worker needs to connect."""
    accepted: asyncio.Future[WorkerConnection]
    protocol_errors: list[str]
    """The latest protocol error on this port. The sender may have been the worker."""


@asynccontextmanager
async def listen(address: str) -> AsyncIterator[WorkerListener]:
    token, loop = secrets.token_hex(32), asyncio.get_running_loop()
    accepted: asyncio.Future[WorkerConnection] = loop.create_future()
    tasks: list[asyncio.Task[None]] = []
    protocol_errors: list[str] = []

    async def authenticate(peer: socket.socket) -> None:
        with ExitStack() as cleanup:
            cleanup.enter_context(peer)
            try:
                hello = await _first_message(peer)
            except ProtocolError as error:
                protocol_errors[:] = [str(error)]
                return
            if hmac.compare_digest(ascii(hello.get("token")), ascii(token)) and not accepted.done():
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                accepted.set_result(WorkerConnection(peer, hello))
                cleanup.pop_all()

    async def accept() -> None:
        while True:
            with suppress(ConnectionError):
                tasks.append(asyncio.create_task(authenticate((await loop.sock_accept(server))[0])))

    try:
        server = socket.create_server(
            (_default_route_address() if address == "auto" else address, 0)
        )
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(
            f"Cannot listen on {address} ({error}). Set --worker-address to a local address."
        ) from None
    with server:
        server.setblocking(False)
        tasks.append(asyncio.create_task(accept()))
        host, port = server.getsockname()
        try:
            yield WorkerListener(Connect(host, port, token), accepted, protocol_errors)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _first_message(peer: socket.socket) -> Message:
    """Read the hello message. No data is lost: a worker sends nothing more until asked."""
    frames = FrameReader(_MAX_HELLO_BYTES)
    with suppress(OSError):
        while data := await asyncio.get_running_loop().sock_recv(peer, _MAX_HELLO_BYTES):
            frames.feed(data)
            if (message := frames.next_message()) is not None:
                return message
    return {}


def _default_route_address() -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        # Connecting a UDP socket sends nothing. It only selects the default network route.
        probe.connect(("192.0.2.1", 9))
        return str(probe.getsockname()[0])
