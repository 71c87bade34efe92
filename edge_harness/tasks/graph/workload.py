"""The work that `ab` gives a graph: a few runs on its inputs."""

import statistics
import time
from collections.abc import Mapping, Sequence

from ...errors import Refused
from ...models.graphs.graph_file import GraphFile
from ...routes.resolve import ResolvedRoute
from ...sessions.graph import GraphSession
from ..outputs import least_snr_db
from ..workload import AbWorkload, Outputs
from .place import GraphReport, admit

_MEASUREMENT_S = 0.02  # The first runs after a pause are slow, so a small graph runs many times.


class GraphWorkload(AbWorkload):
    def __init__(self, route: ResolvedRoute, graph: GraphFile) -> None:
        self._route, self._graph = route, graph.with_fixed_noise() if graph.is_random else graph
        self.params = {f"dim_{name}": size for name, size in graph.free_sizes.items()}
        self.metrics = {"latency_s": ("s", "lower")}
        self.least_snr_db = least_snr_db(route, *graph.precisions)

    async def load(self) -> Sequence[GraphSession]:
        report = GraphReport(self._graph.identity)
        if not (session := await admit(self._route, self._graph, report)):
            raise Refused(*report.refusals)
        self._session = session
        return [session]

    async def measure(self, number: int) -> Mapping[str, float]:
        seconds: list[float] = []
        until = time.monotonic() + _MEASUREMENT_S
        while not seconds or time.monotonic() < until:
            self._session.run()
            seconds.append(self._session.times.device_s)
        return {"latency_s": statistics.median(seconds)}

    async def outputs(self) -> Outputs:
        return self._session.run()
