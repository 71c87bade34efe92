"""Run a graph on a device, and check its placement, its outputs and its speed against the CPU."""

import statistics
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ...config.settings import Settings
from ...errors import BadInput, Refusal, Refused, WorkerError
from ...models.graphs.graph_file import GraphFile, GraphIdentity
from ...models.graphs.inputs import input_types
from ...models.graphs.onnx_file import read_graph
from ...models.graphs.options import GraphOptions
from ...models.graphs.torch_file import is_torch_file, read_torch_file
from ...routes.candidates import candidates
from ...routes.resolve import ResolvedRoute
from ...routes.table import Config, load_config
from ...sessions.graph import GraphSession
from ...sessions.operators import Crossing, OperatorTime
from ...sessions.placement import Placement
from ...worker.wire.tensors import Array, packed_size
from ..outputs import OutputCheck, worst_checks
from .comparison import Answered, compare_samples
from .crossings import with_estimates
from .hint import diagnose_command

ACCELERATORS = ("npu", "gpu_integrated", "gpu_discrete")
_DEFAULT_RUNS = 10
_BROKEN = ("provider_declined_graph", "device_unreachable")
_BATCH_BYTES = 128 << 20  # The samples that are compared at once, with their outputs.


@dataclass(frozen=True)
class Timing:
    """A graph's times. All are medians, except `session_s` and `warm_up_s`."""

    session_s: float
    warm_up_s: float
    device_s: float
    round_trip_s: float
    transport_s: float
    transport: str
    runs: int
    cpu_s: float | None = None
    """The same graph's time on the CPU provider."""


@dataclass
class GraphReport:
    """The results for one graph. Each step of `place` fills in its own fields."""

    graph: GraphIdentity
    dims: dict[str, int] = field(default_factory=dict)
    admitted: bool = False
    route: str | None = None
    device: str | None = None
    refusals: list[Refusal] = field(default_factory=list)
    placement: Placement | None = None
    compared_with: str | None = None
    outputs: list[OutputCheck] = field(default_factory=list)
    timing: Timing | None = None
    versions: dict[str, str] = field(default_factory=dict)
    samples: int = 1
    operators: list[OperatorTime] = field(default_factory=list)
    crossings: list[Crossing] = field(default_factory=list)
    profile_note: str | None = None
    diagnose: str | None = None
    """The command that finds the faulty node, if an output is wrong or the graph crashed."""

    @property
    def refusal_text(self) -> str:
        return " ".join(map(str, self.refusals))

    def wrong_outputs(self) -> list[OutputCheck]:
        return [output for output in self.outputs if output.ok is False]

    def unchecked_outputs(self) -> list[OutputCheck]:
        return [output for output in self.outputs if output.ok is None]


async def place(config: Config, graph: GraphFile, reference: GraphFile | None) -> GraphReport:
    """Run the graph on the first route and device that accept it, and record each refusal."""
    report = GraphReport(graph.identity, graph.free_sizes)
    await place_on(graph_routes(config, graph, ACCELERATORS), graph, reference, report)
    report.refusals += [] if report.admitted else no_device_refusals(config)
    return report


async def place_on(
    routes: Iterable[ResolvedRoute],
    graph: GraphFile,
    reference: GraphFile | None,
    report: GraphReport,
) -> None:
    """Check and time the graph, with each of its operators, on the first route that accepts it."""
    for route in routes:
        files = graph.path, graph.inputs_path, reference.path if reference else None
        hint = graph.family == "onnx" and diagnose_command(route, *files, graph.free_sizes)
        if session := await admit(route, graph, report, time_operators=True):
            async with session:
                await time_and_compare(session, reference, report, then_close=True)
            profile = session.time_profile
            report.operators, report.profile_note = profile.operators, profile.note
            report.crossings = await with_estimates(route, profile.crossings)
            report.diagnose = hint if hint and report.wrong_outputs() else None
            return
        # A declined graph has a placement. Without one, it did not compile or it crashed.
        is_broken = route.available and report.route != route.name
        if hint and is_broken and report.refusals[-1].code in _BROKEN:
            report.diagnose = report.diagnose or hint


@asynccontextmanager
async def open_graph(
    path: str | Path, inputs: Mapping[str, Array] | str | Path | None = None, **settings: object
) -> AsyncIterator[GraphSession]:
    """Load a graph where `edge-harness place` would. Raise Refused if no device accepts it."""
    config = load_config(settings)
    graph = GraphFile(Path(path), GraphOptions.of(config.settings), inputs)
    graph.shapes_may_change = True
    report = GraphReport(graph.identity)
    if not (session := await _first_admitted(config, graph, report)):
        raise Refused(*report.refusals)
    async with session:
        yield session


def read_shapes(
    path: Path, reference: Path | None, settings: Settings
) -> list[tuple[GraphFile, GraphFile | None]]:
    """Read the graph and its reference, once for each shape in --dim or among the samples."""
    files = (GraphFile(path, options) for options in GraphOptions.for_each_shape(settings))
    graphs = [graph for file in files for graph in file.for_each_shape()]
    return [(graph, read_reference(reference, graph) if reference else None) for graph in graphs]


def read_reference(path: Path, graph: GraphFile) -> GraphFile:
    """Read the --reference graph, and give it the graph's inputs in its own float types."""
    if path.is_file() and is_torch_file(path) != (graph.family == "pt"):
        raise BadInput("--reference and the graph must both be ONNX files, or both PyTorch files.")
    try:
        model = read_torch_file(path).interface if is_torch_file(path) else read_graph(path)
        types = input_types(model) if model else {}
    except Refused as refused:
        raise BadInput(f"--reference: {refused.refusals[0].message}") from None
    inputs = {
        name: array.astype(types[name]) if _both_floats(array, types.get(name, "")) else array
        for name, array in graph.inputs.items()
    }
    try:
        return GraphFile(path, GraphOptions(), inputs)
    except BadInput as error:
        raise BadInput(f"--reference {path} cannot take the graph's inputs: {error}") from None


def _both_floats(array: Array, dtype: str) -> bool:
    return np.issubdtype(array.dtype, np.floating) and dtype in ("float16", "float32", "float64")


async def _first_admitted(
    config: Config, graph: GraphFile, report: GraphReport
) -> GraphSession | None:
    for route in graph_routes(config, graph, ACCELERATORS):
        if session := await admit(route, graph, report):
            return session
    report.refusals += no_device_refusals(config)
    return None


def graph_routes(config: Config, graph: GraphFile, kinds: Sequence[str]) -> Iterator[ResolvedRoute]:
    """Yield the routes to try the graph on, in order."""
    if not config.settings.route or config.all_routes_selected:
        routes = config.routes.items()
        capable = {name: spec for name, spec in routes if spec.backend.graph_family == graph.family}
        config = replace(config, routes=capable)
    return candidates(config, kinds)


def no_device_refusals(config: Config) -> list[Refusal]:
    """Return the last refusal of a search that the user left to the harness."""
    if config.settings.route or config.settings.device:
        return []
    message = "No NPU or GPU accepted the graph, and the CPU is used only on request."
    return [Refusal("no_runnable_device", message, "Pass --device cpu to use it.")]


async def admit(
    route: ResolvedRoute, graph: GraphFile, report: GraphReport, time_operators: bool = False
) -> GraphSession | None:
    """Open a session if enough of the graph runs on the device. Otherwise record the refusal."""
    try:
        session = await GraphSession.open(route, graph, time_operators=time_operators)
    except Refused as refused:
        report.refusals += [replace(it, device=route.device.kind) for it in refused.refusals]
        return None
    except WorkerError as error:  # A driver's crash on one device should not end the search.
        remedy = "Check the device's driver, or choose another --route."
        report.refusals.append(
            Refusal("device_unreachable", f"{error}\n", remedy, route.device.kind)
        )
        return None
    report.route, report.placement = route.name, session.placement
    report.versions = session.versions
    if refusal := placement_refusal(route, session.placement):
        report.refusals.append(refusal)
        await session.close()
        return None
    report.admitted, report.device = True, str(route.device)
    return session


def placement_refusal(route: ResolvedRoute, seen: Placement) -> Refusal | None:
    least = route.settings.min_placement
    if seen.fraction is None:
        remedy = "Update the runtime, and put the vendor's tools on the PATH."
        if seen.nodes == 0:
            remedy = "Export the graph again, so that its outputs depend on its inputs."
        return route.refusing("placement_unverified", f"placement was {seen}.", remedy)
    if not seen.is_at_least(least):
        remedy = f"Change the operators that stayed on the CPU; --min-placement is {least:g}."
        return route.refusing("provider_declined_graph", f"only {seen}.", remedy)
    return None


async def time_and_compare(
    session: GraphSession,
    reference: GraphFile | None,
    report: GraphReport,
    then_close: bool = False,
) -> None:
    """Time the session, and compare its outputs with the CPU's or the reference's.

    With `then_close`, the session is closed before the comparison, to free its memory.
    """
    route, graph = session.route, session.graph
    timing = _time(session)
    # Check the last run too: a provider may be correct only while profiled, or only the first time.
    batch: list[Answered] = []
    report.samples, cpu_s = graph.sample_count, None
    for number, (name, inputs) in enumerate(graph.samples(), 1):
        if {key: it.shape for key, it in inputs.items()} != graph.shapes:
            raise BadInput(
                f"{name} has other shapes than the first sample, and only place and accept run "
                "several shapes. Give samples of one shape here."
            )
        first = [session.outputs] if number == 1 else []
        batch.append(Answered(name, inputs, [*first, session.run(inputs)]))
        is_last = number == graph.sample_count
        if not is_last and len(batch) * packed_size(inputs | session.outputs) < _BATCH_BYTES:
            continue
        if is_last and then_close:
            await session.close()
        seen = await compare_samples(route, graph, reference, batch, lambda it: _time(it).device_s)
        report.compared_with, cpu_s, batch = seen.compared_with, seen.cpu_s, []
        report.outputs = worst_checks([report.outputs, seen.outputs])
    report.timing = replace(timing, cpu_s=timing.device_s if route.uses_cpu_provider else cpu_s)


def _time(session: GraphSession) -> Timing:
    session.run()  # The first run was profiled, and this one touches the shared buffer's pages.
    times = []
    for _ in range(session.route.settings.runs or _DEFAULT_RUNS):
        session.run()
        times.append(session.times)
    return Timing(
        session_s=session.session_s,
        warm_up_s=session.warm_up_s,
        device_s=statistics.median(each.device_s for each in times),
        round_trip_s=statistics.median(each.round_trip_s for each in times),
        transport_s=statistics.median(each.round_trip_s - each.device_s for each in times),
        transport=session.link.transport,
        runs=len(times),
    )
