"""A worker that times transformers' own `generate`, with no harness code in the loop."""

import time

from peer_calls import Timed

from edge_harness.worker import serve
from edge_harness.worker.runtimes.pytorch.text import TorchPlain
from edge_harness.worker.service import queued
from edge_harness.worker.wire.calls import Generate


class TransformersPeer(TorchPlain):
    @queued
    def timed(self, call: Timed) -> tuple[list[int], float]:
        """Return the tokens, and the seconds from the first to the last."""
        self._stamps: list[float] = []
        tokens = self.generate(Generate(call.prompt, call.count))
        return tokens, self._stamps[-1] - self._stamps[-call.count]

    def put(self, tokens: object) -> None:
        self._stamps.append(time.perf_counter())


serve.main(TransformersPeer)
