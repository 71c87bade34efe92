"""A task's program on ONNX Runtime."""

import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnx

from ...config.cache import cache_folder
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.inputs import check_types, fed_inputs, input_types, labelled_shape
from ...models.graphs.onnx_file import read_graph
from ...models.graphs.options import GraphOptions
from ...models.graphs.rewrite import follow_data_links, rewrite
from ...routes.resolve import ResolvedRoute
from ...sessions.placement import Placement
from ...sessions.steps import ProgramSession
from ...worker.wire.inference import FirstRun, LoadOrtModel, ModelGraph
from .graph import measure_graph


class OrtProgramSession(ProgramSession):
    service, weight_copies = "ort-model", 2.0

    def __init__(self, route: ResolvedRoute) -> None:
        super().__init__(route)
        # The rewritten graphs stay until the end, because each new shape can need a session.
        self._scratch = tempfile.TemporaryDirectory("-edge-harness", ignore_cleanup_errors=True)

    async def close(self) -> None:
        await super().close()
        self._scratch.cleanup()

    def _load_call(self, threads: int) -> LoadOrtModel:
        route, loading = self.route, self.loading
        self._graphs = {name: self._describe(name, path) for name, path in loading.graphs.items()}
        files = [(it, it.stat().st_size, it.stat().st_ctime_ns) for it in loading.graphs.values()]
        compiled = cache_folder() / "compiled" / f"model-{zlib.crc32(repr(files).encode()):08x}"
        program = route.python.reference_to(loading.program)
        common = route.provider_for_worker(compiled), threads, program, loading.options
        return LoadOrtModel(*common, self._graphs, route.needs_static_shapes)

    def _describe(self, name: str, path: Path) -> ModelGraph:
        path_to = self.route.python.path_to
        model, differs = rewrite(read_graph(path), {})
        check_types(model)
        inputs, types = fed_inputs(model), input_types(model)
        shapes = {value.name: labelled_shape(value) or [] for value in inputs}
        graph = ModelGraph(path_to(path), None, "", shapes, {it: types[it] for it in shapes})
        if _name_free_dimensions(inputs, shapes) or differs:
            graph.data_folder = path_to(follow_data_links(model, path.parent))
            rewritten = Path(self._scratch.name, f"{name}.onnx")
            rewritten.write_bytes(model.SerializeToString())
            graph.stand_in = path_to(rewritten)
        return graph

    async def _measure(self, run: FirstRun) -> Placement:
        assert run.evidence
        types = self._graphs[run.graph].types
        inputs = {name: np.ones(shape, types[name]) for name, shape in run.shapes.items()}
        graph = GraphFile(self.loading.graphs[run.graph], GraphOptions(), inputs)
        return await measure_graph(self.route, graph, run.evidence)


def _name_free_dimensions(
    inputs: list[onnx.ValueInfoProto], shapes: dict[str, list[int | str]]
) -> bool:
    """Name each free dimension, so that a session can fix it. Return whether any changed."""
    changed = False
    for value in inputs:
        for dim, label in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            if isinstance(label, str) and dim.dim_param != label:
                dim.dim_param, changed = label, True
    return changed
