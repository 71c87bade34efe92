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


class _Session:
    def __init__(self, observed: ObservedSession) -> None:
        self.observed, self.runs = observed, 0
        self.binding: ort.IOBinding | None = None
        self._names = [it.name for it in observed.session.get_outputs()]

    def run(self, inputs: Tensors, held: Tensors, options: ort.RunOptions) -> Tensors:
        session = self.observed.session
        if held:  # Binding copies an input to the device, where it stays.
            if not self.binding:
                self.binding, inputs = session.io_binding(), held | inputs
            for name, array in inputs.items():
                self.binding.bind_cpu_input(name, array)
            for name in self._names:
                self.binding.bind_output(name)
            session.run_with_iobinding(self.binding, options)
            outputs = self.binding.copy_outputs_to_cpu()
        else:
            outputs = session.run(self._names, inputs, options)
        self.runs += 1
        return dict(zip(self._names, outputs, strict=True))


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
        self._sessions: dict[tuple[int, ...], _Session] = {}
        self._run_options = ort.RunOptions()

    def compute(self, inputs: Tensors) -> Tensors:
        dims = self._free_sizes(self.held | inputs) if self.is_static else {}
        if (key := tuple(dims.values())) not in self._sessions:
            self._sessions[key] = _Session(self._open(dims))
        session, self._run_options.terminate = self._sessions[key], False
        outputs = session.run(inputs, self.held, self._run_options)
        if session.runs == self.observed_runs:
            shapes = {name: list(array.shape) for name, array in (self.held | inputs).items()}
            self.service.seen.append(FirstRun(self.name, shapes, session.observed.evidence()))
        return outputs

    def hold(self, inputs: Tensors) -> None:
        super().hold(inputs)
        for session in self._sessions.values():
            session.binding = None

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
