"""A graph session on PyTorch."""

from contextlib import nullcontext

from ...sessions.graph import GraphSession
from ...sessions.placement import Placement
from ...sessions.trace import measure_trace
from ...worker.wire.calls import GetTrace, LoadGraph, LoadTorchGraph


class PyTorchGraphSession(GraphSession):
    service = "torch-graph"

    def _load_call(self, threads: int, optimise: bool) -> nullcontext[LoadGraph]:
        provider = self.route.provider_for_worker()
        path = self.route.python.path_to(self.graph.path)
        return nullcontext(LoadTorchGraph(provider, threads, path, self.graph.is_script))

    async def _measure(self) -> Placement:
        return measure_trace(self.route, await self.link.worker.call(GetTrace()))
