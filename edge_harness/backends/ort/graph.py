"""A graph session on ONNX Runtime."""

import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...config.cache import cache_folder
from ...errors import BadInput, Refused, WorkerError
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.rewrite import follow_data_links
from ...models.graphs.work import NodeWork, weigh_nodes
from ...routes.resolve import ResolvedRoute
from ...sessions.graph import GraphSession
from ...sessions.placement import Placement
from ...worker.wire import calls
from ...worker.wire.evidence import Evidence
from .operators import read_time_profile
from .placement import measure_placement


class OrtGraphSession(GraphSession):
    service, has_optimiser, has_profiler = "ort-graph", True, True
    evidence: Evidence

    @contextmanager
    def _load_call(self, threads: int, optimise: bool) -> Iterator[calls.LoadGraph]:
        route, graph, path_to = self.route, self.graph, self.route.python.path_to
        # A provider compiles for one set of shapes, so the shapes are part of the cache key.
        shapes_key = zlib.crc32(repr(sorted(graph.shapes.items())).encode(), graph.variant_key)
        compiled = cache_folder() / "compiled" / f"{graph.identity.digest[-16:]}-{shapes_key:08x}"
        is_fixed = route.needs_static_shapes or not graph.shapes_may_change
        source = calls.GraphSource(path_to(graph.path), graph.dims if is_fixed else {})
        model, differs = graph.read_rewritten(is_fixed)
        with ExitStack() as stack:
            if differs:
                source.data_folder = path_to(follow_data_links(model, graph.path.parent))
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="edge-harness-"))
                rewritten = Path(folder, "rewritten.onnx")
                rewritten.write_bytes(model.SerializeToString())
                source.stand_in = path_to(rewritten)
            provider = route.provider_for_worker(compiled)
            yield calls.LoadOrtGraph(provider, threads, source, optimise, _profile_dir(route))

    async def _measure(self) -> Placement:
        self.evidence = await self.link.worker.call(calls.GetEvidence())
        if warm := [kernel for kernel in self.evidence.kernels or () if kernel.run]:
            self.evidence.kernels = [it for it in self.evidence.kernels or () if not it.run]
        work = _weigh(self.graph, self.evidence)
        self.time_profile = read_time_profile(self.route, self.evidence, warm, work)
        return await measure_graph(self.route, self.graph, self.evidence, work)


async def measure_graph(
    route: ResolvedRoute, graph: GraphFile, evidence: Evidence, work: list[NodeWork] | None = None
) -> Placement:
    """Return the placement that the evidence of the graph's first run shows."""
    work = work or _weigh(graph, evidence)
    placement = measure_placement(route, evidence, work, graph.opset)
    if placement.fraction is None and any(node.multiply_adds is None for node in work):
        # A provider hides the shapes inside fused nodes. An unoptimised CPU run shows them all.
        on_cpu = route.as_reference(on_cpu=True)
        try:
            async with await GraphSession.open(on_cpu, graph, optimise=False) as plain:
                assert isinstance(plain, OrtGraphSession)
                work = _weigh(graph, plain.evidence)
        except (Refused, WorkerError):
            return placement
        return measure_placement(route, evidence, work, graph.opset)
    return placement


def _weigh(graph: GraphFile, evidence: Evidence) -> list[NodeWork]:
    model, _ = graph.read_rewritten()
    kernels = evidence.kernels or []
    shapes = {kernel.name: kernel.output_shapes for kernel in kernels}
    return weigh_nodes(model, graph.shapes, shapes, Counter(it.name for it in kernels))


def _profile_dir(route: ResolvedRoute) -> str | None:
    if (folder := route.settings.profile_dir) is None:
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = f"Cannot create --profile-dir {folder} ({error.strerror})."
        raise BadInput(f"{problem} Choose a folder that you can write to.") from None
    return route.python.path_to(folder)
