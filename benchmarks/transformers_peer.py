"""A worker that times transformers' own `generate`, with nothing between it and the clock."""

import time

from edge_harness.worker import serve
from edge_harness.worker.runtimes.pytorch.text import TorchPlain
from edge_harness.worker.service import queued


class TransformersPeer(TorchPlain):
    @queued
    def timed(self, prompt: list[int], count: int) -> tuple[list[int], float]:
        """The tokens, and the seconds from the first to the last."""
        self._stamps: list[float] = []
        return self.generate(prompt, count), self._stamps[-1] - self._stamps[-count]

    def put(self, tokens: object) -> None:
        self._stamps.append(time.perf_counter())


serve.main(TransformersPeer)
