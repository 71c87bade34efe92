"""Run a checkpoint's parts in PyTorch for a task's program, or export them to ONNX."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from ...importing import import_named
from ...inference.parts import TorchPart
from ...inference.service import ModelService, ServedGraph
from ...service import Service, queued
from ...wire.inference import ExportParts, FirstRun, LoadTorchModel
from ...wire.tensors import Tensors
from .devices import device_peak_bytes, open_device
from .operator_trace import observing

_OPSET = 20  # The highest that DirectML supports.
_UNUSED = re.compile(r"^pooler\.|num_batches_tracked$")  # Many checkpoints leave these out.


def load_pretrained(auto_class: Any, folder: str, **options: Any) -> Any:
    """Load a checkpoint in float32. Raise ValueError if a weight would be left random."""
    model, report = auto_class.from_pretrained(
        folder,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        local_files_only=True,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(it for it in report["missing_keys"] if not _UNUSED.search(it)):
        raise ValueError(f"the checkpoint has no {missing[0]}, so it is not a model for this task")
    return model.eval()


class Positional(torch.nn.Module):  # type: ignore[misc]
    """A transformers model that takes its inputs in order, and returns the named outputs."""

    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def whole_model(
    model: Any, example: Any, outputs: list[str], free_axes: dict[str, dict[int, str]] | None = None
) -> dict[str, TorchPart]:
    """Return a transformers model as one part, named "model"."""
    module = Positional(model, list(example), outputs).eval()
    return {"model": TorchPart(module, dict(example), outputs, free_axes or {})}


class TorchModel(ModelService):
    packages = ("torch", "transformers", "numpy")

    @queued
    def load(self, call: LoadTorchModel) -> None:
        self._device = open_device(call.provider, call.threads)
        parts, dtype = import_named(call.parts)(call.folder, call.options), call.dtype
        graphs = {name: _TorchGraph(self, name, parts[name], self._device, dtype) for name in parts}
        self.serve_program(call, graphs)

    def device_peak_bytes(self) -> int | None:
        return device_peak_bytes(self._device)


class _TorchGraph(ServedGraph):
    def __init__(
        self, service: ModelService, name: str, part: TorchPart, device: Any, dtype: str
    ) -> None:
        super().__init__(service, name)
        self._device, self._dtype, self._has_run = device, getattr(torch, dtype), False
        self._module, self._outputs = part.module.to(device, self._dtype), part.outputs
        self._held: dict[str, Any] = {}
        self.types = {key: it.numpy().dtype.name for key, it in part.example.items()}
        self.inputs = {
            key: [part.free_axes.get(key, {}).get(axis, size) for axis, size in enumerate(it.shape)]
            for key, it in part.example.items()
        }

    def compute(self, inputs: Tensors) -> Tensors:
        if self._has_run:
            return self._compute(inputs, nullcontext())
        with observing() as (tracer, trace):
            outputs = self._compute(inputs, tracer)
        shapes = {name: list(array.shape) for name, array in (self.held | inputs).items()}
        self.service.seen.append(FirstRun(self.name, shapes, trace=trace))
        self._has_run = True
        return outputs

    def hold(self, inputs: Tensors) -> None:
        super().hold(inputs)
        self._held = self._on_device(self.held)

    def _on_device(self, inputs: Tensors) -> dict[str, Any]:
        tensors = {name: _as_type(torch.tensor(it), self._dtype) for name, it in inputs.items()}
        return {name: tensor.to(self._device) for name, tensor in tensors.items()}

    def _compute(self, inputs: Tensors, tracer: Any) -> Tensors:
        given = self._held | self._on_device(inputs)
        with torch.no_grad(), tracer:
            results = self._module(*(given[name] for name in self.types))
        arrays = (_as_type(it.cpu(), torch.float32).numpy() for it in results)
        return dict(zip(self._outputs, arrays, strict=True))


def _as_type(tensor: Any, float_type: Any) -> Any:
    return tensor.to(float_type) if tensor.is_floating_point() else tensor


class PartsExport(Service):
    packages = ("torch", "transformers")

    @queued
    def export(self, call: ExportParts) -> None:
        dtype = getattr(torch, call.precision)
        for name, part in import_named(call.parts)(call.checkpoint, call.options).items():
            torch.onnx.export(
                part.module.to(dtype).eval(),
                tuple(_as_type(it, dtype) for it in part.example.values()),
                str(Path(call.output, f"{name}.onnx")),
                input_names=list(part.example),
                output_names=list(part.outputs),
                dynamic_axes=part.free_axes,
                opset_version=_OPSET,
                dynamo=False,
            )
