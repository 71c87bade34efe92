"""One graph in ONNX Runtime."""

import time
from typing import Any

import onnxruntime as ort

from ...graph_service import GraphService
from ...service import queued
from ...wire.tensors import Tensors
from .provider import GraphSource
from .session import ObservedSession, session_options
from .vendors import make_provider


class OrtGraph(GraphService):
    packages = ("onnxruntime", "numpy")

    @queued
    def load(
        self,
        graph: dict[str, Any],
        provider: dict[str, Any],
        threads: int,
        optimise: bool,
        profile_dir: str | None,
    ) -> float:
        """Returns the seconds that creating the session took."""

        def options() -> ort.SessionOptions:
            chosen = session_options(threads)
            if not optimise:
                chosen.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            return chosen

        started = time.perf_counter()
        source = GraphSource(**graph)
        self._observed = ObservedSession(source, make_provider(provider), options, profile_dir)
        self._outputs = [output.name for output in self._observed.session.get_outputs()]
        return time.perf_counter() - started

    @queued
    def evidence(self) -> dict[str, Any]:
        return self._observed.evidence()

    def compute(self, inputs: Tensors) -> Tensors:
        outputs = self._observed.session.run(self._outputs, inputs)
        return dict(zip(self._outputs, outputs, strict=True))
