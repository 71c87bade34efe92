"""A worker that times plain `vllm.LLM`, with no harness code in the loop."""

import time

from peer_calls import Timed

from edge_harness.worker import serve
from edge_harness.worker.runtimes.vllm.text import VllmPlain
from edge_harness.worker.service import queued
from edge_harness.worker.wire.calls import Generate


class VllmPeer(VllmPlain):
    @queued
    def timed(self, call: Timed) -> tuple[list[int], float]:
        """Return the tokens, and the seconds from the first to the last. A step is one token."""
        engine, stamps = self._llm.llm_engine, []

        def step() -> object:
            outputs = type(engine).step(engine)
            stamps.append(time.perf_counter())
            return outputs

        engine.step = step
        return self.generate(Generate(call.prompt, call.count)), stamps[-1] - stamps[-call.count]


if __name__ == "__main__":  # vLLM's own processes import this file again.
    serve.main(VllmPeer)
