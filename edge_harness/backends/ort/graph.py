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
from ...models.graphs.rewrite import follow_data_links, read_rewritten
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
        route, graph, path = self.route, self.graph, self.route.python.path_to(self.graph.path)
        compiled = cache_folder() / "compiled" / f"{graph.identity.digest[-16:]}{_suffix(graph)}"
        source = calls.GraphSource(path, graph.dims)
        model, differs = read_rewritten(graph.path, graph.shapes)
        with ExitStack() as stack:
            if differs:
                source.data_folder = route.python.path_to(
                    follow_data_links(model, graph.path.parent)
                )
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="edge-harness-"))
                stand_in = Path(folder, "stand-in.onnx")
                stand_in.write_bytes(model.SerializeToString())
                source.stand_in = route.python.path_to(stand_in)
            provider = route.provider_for_worker(compiled)
            yield calls.LoadOrtGraph(provider, threads, source, optimise, _profile_dir(route))

    async def _measure(self) -> Placement:
        self.evidence = await self.link.worker.call(calls.GetEvidence())
        work = self._weigh(self.evidence)
        seen = measure_placement(self.route, self.evidence, work, self.graph.opset)
        if seen.fraction is None and any(node.multiply_adds is None for node in work):
            # A provider hides the shapes inside what it fuses. The plain CPU shows every one.
            try:
                async with await self.open(
                    self.route.as_reference(on_cpu=True), self.graph, optimise=False
                ) as plain:
                    assert isinstance(plain, OrtGraphSession)
                    work = self._weigh(plain.evidence)
            except (Refused, WorkerError):
                return seen
            return measure_placement(self.route, self.evidence, work, self.graph.opset)
        return seen

    def _weigh(self, evidence: Evidence) -> list[NodeWork]:
        model, _ = read_rewritten(self.graph.path, self.graph.shapes)
        kernels = evidence.kernels or []
        shapes = {kernel.name: kernel.output_shapes for kernel in kernels}
        return weigh_nodes(model, self.graph.shapes, shapes, Counter(it.name for it in kernels))


def _suffix(graph: GraphFile) -> str:
    """A provider compiles for one set of shapes."""
    return f"-{zlib.crc32(repr(sorted(graph.shapes.items())).encode()):08x}"


def _profile_dir(route: ResolvedRoute) -> str | None:
    if (folder := route.settings.profile_dir) is None:
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot make --profile-dir {folder} ({error.strerror}).") from None
    return route.python.path_to(folder)
