"""Diagnose a graph: run it whole, search where it is wrong, and verify a remedy."""

import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from ....errors import BadInput, Refusal, Refused, WorkerError
from ....models.graphs.graph_file import GraphFile
from ....planning.budget import graph_bytes
from ....routes.resolve import ResolvedRoute
from ....routes.table import Config
from ....sessions.cuts import CutFailed, CutSession
from ....worker.wire.tensors import Tensors, packed_size
from ...outputs import OutputCheck, badness, least_snr_db, worst_checks
from ..place import ACCELERATORS, graph_routes, no_device_refusals, placement_refusal
from .findings import Diagnosis
from .inquiry import Inquiry, WholeRun
from .progress import announce, counting
from .reproducer import save_whole, write_reproducer
from .workbench import FaultCut, Goal, GraphSample, PreparedGraph, Workbench, whole

_SEARCHED_SAMPLES = 3
_MAX_REPRODUCERS = 10
_CONTROL_GRAPH = """<ir_version: 8, opset_import: ["": 13]>
    control (float[1,4] x) => (float[1,4] y) { y = Identity(x) }"""


@dataclass(frozen=True)
class DiagnosisRequest:
    graphs: list[GraphFile]
    """The graph, once for each shape of its inputs."""
    reference: GraphFile | None
    min_snr_db: float | None
    output: Path | None


async def diagnose(
    config: Config, request: DiagnosisRequest
) -> tuple[Diagnosis, ResolvedRoute | None]:
    """Diagnose on the first route that `place` would use, or that the graph crashes, if any."""
    graph, reference = request.graphs[0], request.reference
    _check(request.graphs, reference)
    samples = sum(it.sample_count for it in request.graphs)
    result = Diagnosis(
        graph.identity, graph.free_sizes, str(reference.path) if reference else None, samples
    )
    for output in sorted(graph.declared_outputs ^ reference.declared_outputs if reference else ()):
        result.unverified.append(f'Only one of the two graphs has the output "{output}".')
    # Two files can be compared on the CPU alone.
    kinds = (*ACCELERATORS, "cpu") if reference else ACCELERATORS
    with _scratch_folder() as folder:
        announce("Reading the graph")
        own = PreparedGraph.read(graph, folder / "graph.data")
        other = PreparedGraph.read(reference, folder / "reference.data") if reference else None
        for route in graph_routes(config, graph, kinds):
            async with AsyncExitStack() as stack:
                try:
                    bench = Workbench(own, other, *_sessions(route, request, folder))
                    stack.push_async_callback(bench.cpu.close)
                    stack.push_async_callback(bench.device.close)
                    await bench.device.worker()
                    for name, inputs in _samples(request.graphs):
                        bench.add_sample(name, inputs)
                    failure = await _admit(bench, result)
                except Refused as refused:
                    result.refusals += refused.refusals
                    continue
                except WorkerError as error:
                    remedy = "Check the device's driver, or choose another --route."
                    kind = route.device.kind
                    result.refusals.append(
                        Refusal("device_unreachable", f"{error}\n", remedy, kind)
                    )
                    continue
                await _examine(bench, request, result, failure)
                return result, route
    result.refusals += no_device_refusals(config)
    return result, None


def _samples(graphs: list[GraphFile]) -> Iterator[tuple[str | None, Tensors]]:
    """Yield each sample, named after its file or, among several shapes, after its sizes."""
    for graph in graphs:
        sizes = ", ".join(f"{name}={size}" for name, size in graph.free_sizes.items())
        for name, inputs in graph.samples():
            yield name or (sizes if graphs[1:] else None), inputs


def _check(graphs: list[GraphFile], reference: GraphFile | None) -> None:
    graph = graphs[0]
    if any(it.inputs.keys() != graph.inputs.keys() for it in graphs):
        raise BadInput("The samples in --inputs set different inputs. Give each the same ones.")
    if graph.family != "onnx":
        raise BadInput(f"diagnose cuts ONNX graphs only. Export {graph.path.name} to ONNX.")
    if reference and not graph.declared_outputs & reference.declared_outputs:
        names = (", ".join(sorted(it.declared_outputs)[:4]) for it in (graph, reference))
        raise BadInput(
            "The graph's outputs ({}) and the reference's ({}) have no name in common. "
            "Give the outputs the same names.".format(*names)
        )


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="edge-harness-", ignore_cleanup_errors=True) as folder:
        try:
            yield Path(folder)
        except OSError as error:
            raise BadInput(
                f"Cannot write a file ({error}). diagnose keeps weights and tensors in "
                f"{Path(folder).parent}. Free some space, or set TMPDIR to another folder."
            ) from None


def _sessions(
    route: ResolvedRoute, request: DiagnosisRequest, folder: Path
) -> tuple[CutSession, CutSession]:
    if route.refusal:
        raise Refused(route.refusal)
    if not (session := route.spec.backend.cut_session()):
        message, remedy = "this route does not run ONNX graphs.", "Choose another --route."
        raise Refused(route.refusing("weight_format_unsupported", message, remedy))
    cpu = route.as_reference(on_cpu=True)
    cpu = replace(cpu, settings=replace(cpu.settings, mask=()))
    files = [request.graphs[0], *filter(None, [request.reference])]
    stored = max(it.stored_bytes for it in files)
    size = graph_bytes(stored, packed_size(files[0].inputs), route.spec.runtime_reserve)
    return session(route, folder, size, optimise=True), session(cpu, folder, size, optimise=False)


async def _admit(bench: Workbench, result: Diagnosis) -> CutFailed | None:
    """Run the whole graph once. Return why it failed, or raise Refused if the device declines."""
    route, graph, inputs = bench.device.route, bench.own.graph, bench.samples[0].inputs
    announce(f"Running the whole graph on {route.name}")
    cut, failure = graph.cut(whole(graph), inputs), None
    try:
        bench.first_outputs = await bench.device.run(cut, inputs)
    except CutFailed as error:
        failure, result.placement = error, None
        await _check_provider_works(bench.device)
    else:
        result.placement = await bench.device.measure(cut, inputs)
        if refusal := placement_refusal(route, result.placement):
            raise Refused(refusal)
    result.route, result.device = route.name, str(route.device)
    result.versions = bench.device.versions
    return failure


async def _check_provider_works(device: CutSession) -> None:
    """Refuse a provider that fails on any graph. The search would blame every node for that."""
    try:
        await device.run(onnx.parser.parse_model(_CONTROL_GRAPH), {"x": np.ones((1, 4), "f4")})
    except CutFailed as error:
        message = f"even a graph with one Identity node fails: {error.first_line}"
        remedy = "Check the device's driver, the provider's options and --load-timeout."
        raise Refused(device.route.refusing("device_unreachable", message, remedy)) from None


async def _examine(
    bench: Workbench, request: DiagnosisRequest, result: Diagnosis, failure: CutFailed | None
) -> None:
    try:
        run = await _run_whole(bench, request, failure, result.unverified)
        limit = bench.device.route.settings.max_samples or _SEARCHED_SAMPLES
        findings, repaired = await Inquiry(bench, run, limit, result).carry_out()
    except CutFailed as error:  # The device's failures are findings, so this is the CPU's.
        files = "the graph or its reference" if request.reference else "the graph"
        message = (
            f"the CPU cannot run {files}, so nothing can be compared. {error.detail or error}\n"
        )
        remedy = "Give a graph that the CPU provider runs, such as the one before compilation."
        refusal = bench.device.route.refusing("provider_declined_graph", message, remedy)
        raise Refused(refusal) from None
    if not request.output:
        return
    try:
        await _write_reproducers(findings, request.output, bench.runs)
        if repaired and result.remedy:
            result.remedy.graph = request.output / "remedy.onnx"
            save_whole(repaired, result.remedy.graph)
    except OSError as error:
        raise BadInput(f"Cannot write to --output ({error}). Choose another folder.") from None
    result.reproducer = result.faults[0].reproducer if result.faults else None


async def _write_reproducers(findings: list[FaultCut], folder: Path, runs: int) -> None:
    for number, finding in enumerate(findings[:_MAX_REPRODUCERS], 1):
        finding.fault.reproducer = await write_reproducer(finding, folder / f"fault-{number}", runs)


async def _run_whole(
    bench: Workbench, request: DiagnosisRequest, failure: CutFailed | None, unverified: list[str]
) -> WholeRun:
    """Run every sample on the device, and sort the samples with the worst one first."""
    graph, route = bench.own.graph, bench.device.route
    files = [bench.own.file, *filter(None, [request.reference])]
    goals = [
        Goal(
            of_reference=count == 2,
            least_db=least_snr_db(route, *(each for it in files[:count] for each in it.precisions)),
            is_quantised=any(it.is_quantised for it in files[:count]),
        )
        for count in range(1, len(files) + 1)
    ]
    if request.min_snr_db is not None:
        goals[-1] = replace(goals[-1], least_db=request.min_snr_db)
    elif goals[-1].of_reference and goals[-1].is_quantised:
        goals[-1] = replace(goals[-1], checks_parts=False)
    checks: dict[GraphSample, list[list[OutputCheck]]] = {}
    placed = [request.graphs[0].shapes]

    async def check(sample: GraphSample, outputs: Tensors) -> list[list[OutputCheck]]:
        return [await goal.check(bench, sample, outputs) for goal in goals]

    for sample in counting(bench.samples, "Running the samples"):
        await bench.expected(sample, of_reference=False)  # A graph that the CPU rejects is refused.
        if failure:
            break
        inputs = sample.inputs
        cut = graph.cut(whole(graph), inputs)
        try:
            outputs = await bench.device.run(cut, inputs)
        except CutFailed as error:
            failure = error
            bench.samples.sort(key=lambda it: it is not sample)
            break
        if (shapes := {name: it.shape for name, it in inputs.items()}) not in placed:
            placed.append(shapes)  # A provider can leave one shape to the CPU.
            if refusal := placement_refusal(route, await bench.device.measure(cut, inputs)):
                unverified.append(f"The device was not checked on {sample.name}. {refusal.message}")
        checks[sample] = await check(sample, outputs)
        if sample is bench.samples[0]:  # This was its second run.
            first = await check(sample, bench.first_outputs)
            if all(it.ok for it in first[0]) and not all(it.ok for it in checks[sample][0]):
                bench.runs = 2
            checks[sample] = [*map(worst_checks, zip(first, checks[sample], strict=True))]
    if failure:
        why = "the device does not run the graph"
        lost = [OutputCheck(name, False, reason=why) for name in graph.outputs]
        return WholeRun(goals, [lost] * len(goals), failure, request.min_snr_db)
    bench.samples.sort(
        key=lambda it: max(badness(each) for by_goal in checks[it] for each in by_goal),
        reverse=True,
    )
    worst = [worst_checks(it) for it in zip(*checks.values(), strict=True)]
    return WholeRun(goals, worst, None, request.min_snr_db)
