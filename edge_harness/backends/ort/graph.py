"""A graph session on ONNX Runtime."""

import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...config.cache import cache_folder
from ...errors import BadInput, Refused, WorkerError
from ...models.graphs.rewrite import follow_data_links
from ...models.graphs.work import NodeWork, weigh_nodes
from ...routes.resolve import ResolvedRoute
from ...sessions.graph import GraphSession
from ...sessions.placement import Placement
from ...worker.wire import calls
from ...worker.wire.evidence import Evidence
from .placement import measure_placement


class OrtGraphSession(GraphSession):
    service, has_optimiser = "ort-graph", True
    evidence: Evidence

    @contextmanager
    def _load_call(self, threads: int, optimise: bool) -> Iterator[calls.LoadGraph]:
        route, graph, path_to = self.route, self.graph, self.route.python.path_to
        # A provider compiles for one set of shapes, so the shapes are part of the cache key.
        shapes_key = zlib.crc32(repr(sorted(graph.shapes.items())).encode(), graph.variant_key)
        compiled = cache_folder() / "compiled" / f"{graph.identity.digest[-16:]}-{shapes_key:08x}"
        source = calls.GraphSource(path_to(graph.path), graph.dims)
        model, differs = graph.read_rewritten()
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
        work = self._weigh(self.evidence)
        placement = measure_placement(self.route, self.evidence, work, self.graph.opset)
        if placement.fraction is None and any(node.multiply_adds is None for node in work):
            # A provider hides the shapes inside fused nodes. An unoptimised CPU run shows them all.
            on_cpu = self.route.as_reference(on_cpu=True)
            try:
                async with await self.open(on_cpu, self.graph, optimise=False) as plain:
                    assert isinstance(plain, OrtGraphSession)
                    work = self._weigh(plain.evidence)
            except (Refused, WorkerError):
                return placement
            return measure_placement(self.route, self.evidence, work, self.graph.opset)
        return placement

    def _weigh(self, evidence: Evidence) -> list[NodeWork]:
        model, _ = self.graph.read_rewritten()
        kernels = evidence.kernels or []
        shapes = {kernel.name: kernel.output_shapes for kernel in kernels}
        return weigh_nodes(model, self.graph.shapes, shapes, Counter(it.name for it in kernels))


def _profile_dir(route: ResolvedRoute) -> str | None:
    if (folder := route.settings.profile_dir) is None:
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = f"Cannot create --profile-dir {folder} ({error.strerror})."
        raise BadInput(f"{problem} Choose a folder that you can write to.") from None
    return route.python.path_to(folder)
