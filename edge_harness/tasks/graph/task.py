"""A bare graph: an ONNX or PyTorch file that takes tensors and returns tensors."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from ...errors import Refused
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.options import GraphOptions
from ...routes.resolve import ResolvedRoute
from ...sessions.session import Observable
from ..checks import ParityCheck, PlacementCheck
from ..outputs import OutputCheck
from ..task import Case, Task
from .place import GraphReport, admit, read_reference, time_and_compare


class GraphTask(Task):
    name = "graph"
    # A graph's activations are unknown before it runs, so there is no budget for `memory` to check.
    criteria = MappingProxyType(
        {"startup": Observable.LOADING, "parity": None, "placement": Observable.PLACEMENT}
    )
    benchmarks = ("graph",)

    def recognises(self, route: ResolvedRoute) -> bool:
        is_graph = Path(route.settings.model).suffix.lower() in (".onnx", ".pt2", ".pt")
        return is_graph and not route.spec.backend.is_external

    def case(self, route: ResolvedRoute) -> Case:
        return GraphCase(self, route)


@dataclass
class GraphParity(ParityCheck):
    compared_with: str | None
    outputs: list[OutputCheck]
    unverified: list[str]

    def output_checks(self) -> list[tuple[str, OutputCheck]]:
        return [(str(self.compared_with), output) for output in self.outputs]

    def __str__(self) -> str:
        return "\n".join(f"{output}, against {self.compared_with}" for output in self.outputs)


class GraphCase(Case):
    """A graph on one route. It is run once, as by `edge-harness place`, for all the criteria."""

    _report: GraphReport | None = None

    @cached_property
    def _files(self) -> tuple[GraphFile, GraphFile | None]:
        settings = self.route.settings
        graph = GraphFile(Path(settings.model).expanduser(), GraphOptions.of(settings))
        reference = read_reference(Path(settings.reference), graph) if settings.reference else None
        return graph, reference

    def check_settings(self) -> None:
        self.loaded_dtype = self._files[0].format

    async def load(self) -> None:
        if not (report := await self._placed()).placement:
            raise Refused(*report.refusals)

    async def check_parity(self) -> GraphParity:
        report = await self._placed()
        reasons = report.unchecked_outputs() if report.admitted else report.refusals
        return GraphParity(report.compared_with, report.outputs, list(map(str, reasons)))

    async def check_placement(self) -> PlacementCheck:
        report = await self._placed()
        if not report.placement:
            return PlacementCheck(not_run={"the graph": report.refusal_text})
        return PlacementCheck({"the graph": report.placement}, evidence=vars(report.placement))

    def has_graph_for(self, family: str | None) -> bool:
        return True  # A route that cannot run the graph refuses it and says why.

    async def graph_to_time(self) -> tuple[Path, None]:
        return self._files[0].path, None

    async def _placed(self) -> GraphReport:
        if self._report is None:
            graph, reference = self._files
            report = GraphReport(graph.identity)
            if session := await admit(self.route, graph, report):
                async with session:
                    await time_and_compare(session, reference, report, then_close=True)
            self._report, self.versions = report, report.versions
            self._record_device([report.placement])
        return self._report
