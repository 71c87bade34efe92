"""The service that runs one graph in ONNX Runtime."""

import time
from functools import partial

from ...graph_service import GraphService
from ...service import queued
from ...wire.calls import DescribeProvider, GetEvidence, LoadOrtGraph, ProviderSetup
from ...wire.evidence import Evidence
from ...wire.tensors import Tensors
from .session import ObservedSession, session_options
from .vendors import make_provider


class OrtGraph(GraphService):
    packages = ("onnxruntime", "numpy")

    @queued
    def load(self, call: LoadOrtGraph) -> float:
        started = time.perf_counter()
        provider = make_provider(call.provider)
        options = partial(session_options, call.threads, call.optimise)
        self._observed = ObservedSession(call.graph, provider, options, call.profile_dir)
        self._outputs = [output.name for output in self._observed.session.get_outputs()]
        return time.perf_counter() - started

    @queued
    def evidence(self, _: GetEvidence) -> Evidence:
        return self._observed.evidence()

    @queued
    def describe_provider(self, call: DescribeProvider) -> ProviderSetup:
        provider = make_provider(call.provider)
        options = {**provider.portable_defaults(), **provider.options}
        return ProviderSetup(provider.name, options, provider.plugin, provider.device.id)

    def compute(self, inputs: Tensors) -> Tensors:
        outputs = self._observed.session.run(self._outputs, inputs)
        return dict(zip(self._outputs, outputs, strict=True))
