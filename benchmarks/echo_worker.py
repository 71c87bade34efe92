"""A worker that echoes tensors over the harness's own link, and bytes over a bare socket."""

import socket
import threading
from dataclasses import dataclass

from edge_harness.worker import serve
from edge_harness.worker.graph_service import GraphService
from edge_harness.worker.service import queued
from edge_harness.worker.wire.calls import Call


def receive_joined(connection: socket.socket, size: int) -> bytes:
    """Receive `size` bytes in the usual way: collect the pieces, and join them."""
    pieces = []
    while size and (piece := connection.recv(size)):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


@dataclass
class EchoBytes(Call[None], op="echo_bytes"):
    port: int
    size: int
    framed: bool


class Echo(GraphService):
    def compute(self, inputs):
        return inputs

    @queued
    def echo_bytes(self, call: EchoBytes) -> None:
        size, framed = call.size, call.framed
        connection = socket.create_connection(("127.0.0.1", call.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def echo() -> None:
            while header := receive_joined(connection, 8 if framed else size):
                connection.sendall(header + receive_joined(connection, size) if framed else header)

        threading.Thread(target=echo, daemon=True).start()


if __name__ == "__main__":
    serve.main(Echo)
