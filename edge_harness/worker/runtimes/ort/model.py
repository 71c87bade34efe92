"""The service that runs a task's program on ONNX Runtime."""

from dataclasses import replace
from functools import partial

import onnxruntime as ort

from ...inference.service import ModelService, ServedGraph
from ...service import queued
from ...wire.calls import GraphSource
from ...wire.inference import FirstRun, LoadOrtModel, ModelGraph
from ...wire.protocol import from_json
from ...wire.tensors import Tensors
from .session import ObservedSession, session_options
from .vendors import make_provider


class OrtModel(ModelService):
    packages = ("onnxruntime", "numpy")

    @queued
    def load(self, call: LoadOrtModel) -> None:
        self.serve_program(call, {name: _OrtGraph(self, name, call) for name in call.graphs})


class _OrtGraph(ServedGraph):
    """A graph with one session or, on a device that needs static shapes, one for each shape."""

    def __init__(self, service: ModelService, name: str, call: LoadOrtModel) -> None:
        super().__init__(service, name)
        self._call, self._file = call, from_json(ModelGraph, call.graphs[name])
        self.inputs, self.types, self.is_static = (
            self._file.shapes,
            self._file.types,
            call.is_static,
        )
        self._sessions: dict[tuple[int, ...], tuple[ort.InferenceSession, list[str]]] = {}
        self._run_options = ort.RunOptions()

    def compute(self, inputs: Tensors) -> Tensors:
        dims = self._free_sizes(inputs) if self.is_static else {}
        key, observed = tuple(dims.values()), None
        if key in self._sessions:
            session, names = self._sessions[key]
        else:
            observed = self._open(dims)
            session, names = observed.session, [it.name for it in observed.session.get_outputs()]
        self._run_options.terminate = False
        outputs = session.run(names, inputs, self._run_options)
        if observed:
            shapes = {name: list(array.shape) for name, array in inputs.items()}
            self.service.seen.append(FirstRun(self.name, shapes, observed.evidence()))
            self._sessions[key] = session, names
        return dict(zip(names, outputs, strict=True))

    def interrupt(self) -> None:
        self._run_options.terminate = True

    def _free_sizes(self, inputs: Tensors) -> dict[str, int]:
        return {
            dim: size
            for name, shape in self.inputs.items()
            for dim, size in zip(shape, inputs[name].shape, strict=False)
            if isinstance(dim, str)
        }

    def _open(self, dims: dict[str, int]) -> ObservedSession:
        file, choice = self._file, self._call.provider
        if choice.cache:  # A provider compiles for one set of shapes.
            sizes = "x".join(map(str, dims.values()))
            choice = replace(choice, cache=f"{choice.cache}-{self.name}-{sizes}")
        is_fixed = self.is_static or all(type(it) is int for s in self.inputs.values() for it in s)
        options = partial(_options, self._call.threads, is_fixed)
        source = GraphSource(file.path, dims, file.stand_in, file.data_folder)
        return ObservedSession(source, make_provider(choice), options)


def _options(threads: int, has_one_shape: bool) -> ort.SessionOptions:
    options = session_options(threads)
    options.enable_mem_pattern = has_one_shape  # A pattern is kept for each shape, without limit.
    return options
