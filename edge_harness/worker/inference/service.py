"""The base services that run a task's code, and its program with the model's graphs."""

import inspect
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..graph_service import GraphService
from ..importing import import_named
from ..service import immediate, queued
from ..wire.inference import FirstRun, GetFirstRuns, Interrupt, LoadModel, RecordCalls
from ..wire.protocol import Message
from ..wire.tensors import Tensors
from .parts import LoadedGraph


class StepService(GraphService):
    """A service that calls the methods of `part`. A generator advances one step per request."""

    part: Any
    _running: dict[str, Iterator[Tensors]]

    def serve(self, part: Any) -> None:
        self.part, self._running = part, {}

    def respond(self, inputs: Tensors, request: Message) -> tuple[Tensors, Message]:
        name = request["method"]
        if "next" not in request:
            method = getattr(self.part, name)
            if not inspect.isgeneratorfunction(method):
                return method(inputs), {}
            # Later requests overwrite the shared buffer that the inputs are in.
            self._running[name] = method({key: it.copy() for key, it in inputs.items()})
        outputs = next(self._running[name], None)
        return ({}, {"ended": True}) if outputs is None else (outputs, {"more": True})


class ServedGraph(LoadedGraph):
    """The part of a graph's call that is the same in every runtime."""

    def __init__(self, service: "ModelService", name: str) -> None:
        self.service, self.name = service, name
        self.held: Tensors = {}

    def __call__(self, inputs: Tensors) -> Tensors:
        if self.service.is_interrupted.is_set():
            raise InterruptedError("the request was cancelled")
        if len(inputs) == len(self.types) == 1:
            inputs = dict(zip(self.types, inputs.values(), strict=True))
        if missing := self.types.keys() - inputs.keys() - self.held.keys():
            raise LookupError(f"the {self.name} graph needs {sorted(missing)}, not {[*inputs]}")
        fed = self._taken(inputs)
        outputs = self.compute(fed)
        self.service.record(self, fed, outputs)
        return outputs

    def hold(self, inputs: Tensors) -> None:
        self.held = self._taken(inputs)
        self.service.recorded_held.discard(self.name)

    def compute(self, inputs: Tensors) -> Tensors:
        """Run the graph on these inputs and the held ones. Add a FirstRun for each new session."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Make a running `compute` raise soon, if the runtime can."""

    def _taken(self, inputs: Tensors) -> Tensors:
        taken = {name: np.asarray(inputs[name]) for name in self.types if name in inputs}
        for name, array in taken.items():
            if array.dtype.kind == "f" and "int" in (kind := self.types[name]):
                raise TypeError(f"the input {name} is {kind}, but the pre-processing gives floats")
        return {name: np.asarray(array, self.types[name]) for name, array in taken.items()}


class ModelService(StepService):
    """The base service of a Program. Each runtime's subclass loads the graphs."""

    def serve_program(self, call: LoadModel, graphs: Mapping[str, ServedGraph]) -> None:
        self.seen: list[FirstRun] = []
        self.is_interrupted = threading.Event()
        self._graphs, self._recording = graphs, RecordCalls(None, 0)
        self._calls: Counter[str] = Counter()
        self.recorded_held: set[str] = set()
        """The graphs whose held inputs are in a recorded call already."""
        self.serve(import_named(call.program)(graphs, call.options))

    def respond(self, inputs: Tensors, request: Message) -> tuple[Tensors, Message]:
        if "next" not in request:
            self.is_interrupted.clear()
        return super().respond(inputs, request)

    def record(self, graph: ServedGraph, inputs: Tensors, outputs: Tensors) -> None:
        folder, number = self._recording.folder, self._calls[graph.name]
        if folder and number < self._recording.most:
            self._calls[graph.name] += 1
            if graph.name not in self.recorded_held:
                self.recorded_held.add(graph.name)
                inputs = graph.held | inputs
            for kind, tensors in (("inputs", inputs), ("outputs", outputs)):
                path = Path(folder, f"{graph.name}-{number:05}-{kind}.npz")
                np.savez(path, allow_pickle=False, **tensors)

    @queued
    def record_calls(self, call: RecordCalls) -> None:
        self._recording, self._calls, self.recorded_held = call, Counter(), set()

    @queued
    def first_runs(self, _: GetFirstRuns) -> list[FirstRun]:
        return self.seen

    @immediate
    def interrupt(self, _: Interrupt) -> None:
        self.is_interrupted.set()
        for graph in self._graphs.values():
            graph.interrupt()
