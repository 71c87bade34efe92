"""A worker that times onnxruntime-genai's own loop, with no harness code in the loop."""

import json
import time

import numpy as np
import onnxruntime_genai as genai
from peer_calls import Timed

from edge_harness.worker import serve
from edge_harness.worker.service import Service, queued
from edge_harness.worker.wire.calls import LoadGenai
from edge_harness.worker.wire.evidence import Evidence


class GenaiPeer(Service):
    packages = ("onnxruntime_genai",)

    @queued
    def load(self, call: LoadGenai) -> Evidence:
        config = genai.Config(call.folder)
        # By default genai may use fewer threads, which would favour the harness.
        options = {"session_options": {"intra_op_num_threads": call.threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model = genai.Model(config)
        self._search = {
            "max_length": call.max_length,
            "chunk_size": call.chunk_tokens,
            "do_sample": False,
        }
        return Evidence()

    @queued
    def timed(self, call: Timed) -> tuple[list[int], float]:
        """Return the tokens, and the seconds from the first to the last."""
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(**self._search)
        generator = genai.Generator(self._model, parameters)
        generator.append_tokens(np.array(call.prompt, np.int32))
        tokens, stamps = [], []
        while len(tokens) < call.count and not generator.is_done():
            generator.generate_next_token()
            tokens.append(int(generator.get_next_tokens()[0]))
            stamps.append(time.perf_counter())
        return tokens, stamps[-1] - stamps[0]


serve.main(GenaiPeer)
