"""The base service for graphs. Runs use a separate connection that carries only tensors."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from .service import Service, queued
from .wire.calls import Connect, Share, Unshare
from .wire.link import connect
from .wire.protocol import Message, encode
from .wire.tensors import TensorChannel, Tensors


class GraphService(Service):
    def compute(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError

    def respond(self, inputs: Tensors, request: Message) -> tuple[Tensors, Message]:
        """Return the outputs, and what else the reply says."""
        return self.compute(inputs), {}

    @queued
    def open_channel(self, call: Connect) -> None:
        self._channel = TensorChannel(connect(call.host, call.port))
        self._channel.socket.sendall(encode({"token": call.token}))
        threading.Thread(target=self._serve_runs, daemon=True).start()

    @queued
    def share(self, call: Share) -> None:
        self._channel.share(Path(call.path), call.split, sends_first_part=False)

    @queued
    def unshare(self, _: Unshare) -> None:
        self._channel.unshare()

    def _serve_runs(self) -> None:
        with suppress(ConnectionError):
            while True:
                self._channel.send(*self._answer(*self._channel.receive()))

    def _answer(self, inputs: Tensors, request: Message) -> tuple[Tensors, Message]:
        if "echo" in request:  # The controller is checking that shared memory works both ways.
            return {name: ~array for name, array in inputs.items()}, {}
        started = time.perf_counter()
        try:
            outputs, reply = self.respond(inputs, request)
        except Exception as error:
            return {}, {"error": f"{type(error).__name__}: {error}"}
        return outputs, {**reply, "device_s": time.perf_counter() - started}
