"""A bare graph: an ONNX or PyTorch file that takes tensors and returns tensors."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from ...errors import BadInput, Refused
from ...models.graphs.graph_file import GraphFile
from ...routes.resolve import ResolvedRoute
from ...sessions.session import Observable
from ..checks import ParityCheck, PlacementCheck
from ..outputs import OutputCheck
from ..task import Case, Task
from ..workload import AbWorkload
from .place import GraphReport, place_on, read_shapes
from .workload import GraphWorkload

_RECORDED_OPERATORS = 200


class GraphTask(Task):
    name = "graph"
    # A graph's activations are unknown before it runs, so there is no budget for `memory` to check.
    criteria = MappingProxyType(
        {"startup": Observable.LOADING, "parity": None, "placement": Observable.PLACEMENT}
    )
    benchmarks = ("graph",)
    metrics = MappingProxyType({})
    ignored_settings = frozenset({
        "tokenizer", "dtype", "genai", "max_tokens", "max_model_len", "max_num_seqs",
        "max_num_batched_tokens", "prompt_tokens", "gen_tokens", "context_tokens", "concurrency",
        "data", "max_samples", "min_accuracy", "recogniser",
    })  # fmt: skip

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

    _reports: dict[str, GraphReport] | None = None

    @cached_property
    def _shapes(self) -> list[tuple[GraphFile, GraphFile | None]]:
        settings = self.route.settings
        reference = Path(settings.reference) if settings.reference else None
        return read_shapes(Path(settings.model).expanduser(), reference, settings)

    def check_settings(self) -> None:
        if self.route.settings.data and not self.route.settings.task:
            raise BadInput(
                f"--data cannot be used, because the task of {self.route.settings.model} is "
                "unknown. Put its config.json beside it, give its checkpoint as --reference, "
                "or pass --task graph."
            )
        self.loaded_dtype = self._shapes[0][0].format

    async def load(self) -> None:
        for report in (await self._placed()).values():
            if not report.placement:
                raise Refused(*report.refusals)

    async def check_parity(self) -> GraphParity:
        parity = GraphParity(None, [], [])
        for shape, report in (await self._placed()).items():
            parity.compared_with = parity.compared_with or report.compared_with
            parity.outputs += [replace(it, name=it.name + shape) for it in report.outputs]
            parity.unverified += [] if report.admitted else map(str, report.refusals)
        parity.unverified += [str(output) for output in parity.outputs if output.ok is None]
        return parity

    async def check_placement(self) -> PlacementCheck:
        reports = {f"the graph{shape}": it for shape, it in (await self._placed()).items()}
        seen = {name: it.placement for name, it in reports.items() if it.placement}
        not_run = {name: it.refusal_text for name, it in reports.items() if not it.placement}
        lowest = min(seen.values(), key=lambda it: it.fraction or 0, default=None)
        evidence = dict(vars(lowest)) if lowest else {}
        if report := next((it for it in reports.values() if it.placement is lowest), None):
            evidence |= {
                "operators": report.operators[:_RECORDED_OPERATORS],
                "crossings": report.crossings[:_RECORDED_OPERATORS],
                "profile_note": report.profile_note,
            }
        return PlacementCheck(seen, not_run=not_run, evidence=evidence)

    async def diagnose_commands(self) -> list[str]:
        reports = (await self._placed()).values()
        return list(dict.fromkeys(it.diagnose for it in reports if it.diagnose))

    def has_graph_for(self, family: str | None) -> bool:
        return True  # A route that cannot run the graph refuses it and says why.

    async def graph_to_time(self) -> tuple[Path, None]:
        return self._shapes[0][0].path, None

    def workloads(self) -> list[AbWorkload]:
        self.check_settings()
        return [GraphWorkload(self.route, graph) for graph, _ in self._shapes]

    async def _placed(self) -> dict[str, GraphReport]:
        """Return each shape's report, under a suffix that names the shape if there are several."""
        if self._reports is None:
            reports = {}
            for graph, reference in self._shapes:
                report = GraphReport(graph.identity, graph.free_sizes)
                await place_on([self.route], graph, reference, report)
                sizes = ", ".join(f"{name}={size}" for name, size in report.dims.items())
                sizes += f" ({graph.sample_files[0].name})" if graph.sample_files else ""
                reports[f" at {sizes}" if self._shapes[1:] else ""] = report
                self.versions = report.versions or self.versions
            self._reports = reports
            self._record_device([report.placement for report in reports.values()])
        return self._reports
