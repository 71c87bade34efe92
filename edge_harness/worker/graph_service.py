"""Serve a graph's runs on a link of their own, which carries tensors and nothing else."""

import threading
import time
from pathlib import Path
from typing import Any

from .service import Service, queued
from .wire.link import connect
from .wire.protocol import encode
from .wire.tensors import TensorChannel, Tensors


class GraphService(Service):
    def compute(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError

    @queued
    def open_channel(self, host: str, port: int, token: str) -> None:
        self._channel = TensorChannel(connect(host, port))
        self._channel.socket.sendall(encode({"token": token}))
        threading.Thread(target=self._serve_runs, daemon=True).start()

    @queued
    def share(self, path: str, split: int) -> None:
        self._channel.share(Path(path), split, sends_first_part=False)

    @queued
    def unshare(self) -> None:
        self._channel.unshare()

    def _serve_runs(self) -> None:
        try:
            while True:
                self._channel.send(*self._answer(*self._channel.receive()))
        except ConnectionError:
            pass

    def _answer(self, inputs: Tensors, request: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        if "echo" in request:  # The controller's check that the mapping is coherent.
            return {name: ~array for name, array in inputs.items()}, {}
        started = time.perf_counter()
        try:
            outputs = self.compute(inputs)
        except Exception as error:
            return {}, {"error": f"{type(error).__name__}: {error}"}
        return outputs, {"device_s": time.perf_counter() - started}
