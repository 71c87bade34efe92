"""The service that runs one exported PyTorch graph: a .pt2 program, or TorchScript."""

import importlib
import time
import zipfile
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_unflatten

from ...graph_service import GraphService
from ...service import queued
from ...wire.calls import GetTrace, LoadTorchGraph
from ...wire.evidence import Trace
from ...wire.tensors import Tensors
from .devices import device_peak_bytes, open_device
from .operator_trace import observing

Runner = Callable[[dict[str, Any]], Any]

_MODEL_OUTPUTS = "transformers.modeling_outputs"


class TorchGraph(GraphService):
    packages = ("torch", "numpy")

    @queued
    def load(self, call: LoadTorchGraph) -> float:
        started = time.perf_counter()
        self._device = open_device(call.provider, call.threads)
        self._run = (_load_script if call.is_script else _load_program)(call.path, self._device)
        self._evidence = Trace()
        return time.perf_counter() - started

    @queued
    def evidence(self, _: GetTrace) -> Trace:
        return self._evidence

    def compute(self, inputs: Tensors) -> Tensors:
        if self._evidence.operators is not None:
            return self._compute(inputs, nullcontext())
        with observing() as (trace, self._evidence):
            return self._compute(inputs, trace)

    def _compute(self, inputs: Tensors, trace: Any) -> Tensors:
        given = {name: torch.tensor(array).to(self._device) for name, array in inputs.items()}
        with torch.no_grad(), trace:
            result = self._run(given)
        named = isinstance(result, dict) and all(map(torch.is_tensor, result.values()))
        if not named:
            leaves = (leaf for leaf in tree_leaves(result) if leaf is not None)
            result = {f"output_{index}": leaf for index, leaf in enumerate(leaves)}
        return {str(name): _to_array(torch.as_tensor(value)) for name, value in result.items()}

    def device_peak_bytes(self) -> int | None:
        return device_peak_bytes(self._device)


def _to_array(tensor: Any) -> Any:
    tensor = tensor.cpu()
    return np.asarray(tensor.float() if tensor.dtype == torch.bfloat16 else tensor, order="C")


def _load_program(path: str, device: Any) -> Runner:
    with zipfile.ZipFile(path) as archive:
        texts = (archive.read(name) for name in archive.namelist() if name.endswith(".json"))
        if any(_MODEL_OUTPUTS.encode() in text for text in texts):
            # The import registers the model's output classes.
            importlib.import_module(_MODEL_OUTPUTS)
    program = torch.export.load(path)
    try:
        from torch.export.passes import move_to_device_pass
    except ImportError:  # torch 2.4, for DirectML.
        module = program.module().to(device)
    else:
        module = move_to_device_pass(program, device).module()
    # For an input that was a constant during export, this list has the value instead of a name.
    names = program.graph_signature.user_inputs

    def run(given: dict[str, Any]) -> Any:
        flat = [given.get(name, name) for name in names]
        args, kwargs = tree_unflatten(flat, program.call_spec.in_spec)
        return module(*args, **kwargs)

    return run


def _load_script(path: str, device: Any) -> Runner:
    module = torch.jit.load(path, map_location="cpu").eval().to(device)
    names = {argument.name for argument in module.forward.schema.arguments}
    # Tracing invents argument names. If the input names differ, pass the inputs in saved order.
    return lambda given: module(**given) if names >= set(given) else module(*given.values())
