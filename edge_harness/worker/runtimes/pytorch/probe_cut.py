"""Cut two small graphs from a real model: a block's MLP, and a slice of the output head.

Each graph is saved with real activations as input, and with the source model's float32 output.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization

from ...service import Service, queued
from ...wire.calls import CutProbe
from ...wire.tensors import Array
from .reference import load_checkpoint

_ROWS = 32
_HEAD_COLUMNS = 4096  # The complete head would take minutes to compile for an NPU or an emulator.
# DirectML supports opsets up to 20, and 16-bit QDQ needs opset 21.
_FLOAT_OPSET, _QDQ_OPSET = 20, 21
_RECIPES: dict[str, dict[str, Any]] = {
    "a16w8": {"per_channel": True},
    "a16w8-matmul": {"per_channel": False, "op_types_to_quantize": ["MatMul"]},
}


class ProbeCut(Service):
    packages = ("torch", "transformers", "onnxruntime")

    @queued
    def export(self, call: CutProbe) -> None:
        model, tokens = load_checkpoint(call.checkpoint), call.tokens
        mlps = [module for name, module in model.named_modules() if name.endswith(".mlp")]
        mlp, head = mlps[len(mlps) // 2], model.get_output_embeddings()
        for name, (inputs, outputs) in _trace(model, {"mlp": mlp, "head": head}, tokens).items():
            graph = _Graph(np.float16 if call.precision == "fp16" else np.float32)
            if name == "mlp":
                graph.gated_mlp(mlp, model.config)
            else:
                graph.linear("x", head, slice(_HEAD_COLUMNS))
            # The first token's activations are outliers in most models, so skip that token.
            starts = range(1, len(tokens) - _ROWS + 1, _ROWS)
            windows = [inputs[:, start : start + _ROWS].astype(graph.dtype) for start in starts]
            expected = outputs[:, 1 : 1 + _ROWS, : _HEAD_COLUMNS if name == "head" else None]
            path = Path(call.output, f"{name}.onnx")
            is_quantised = call.precision in _RECIPES
            opset = _QDQ_OPSET if is_quantised else _FLOAT_OPSET
            onnx.save(graph.finish(name, windows[0].shape, expected.shape, opset), path)
            if is_quantised:
                _quantise(path, windows, _RECIPES[call.precision])
            np.savez(path.with_name(f"{name}-inputs.npz"), x=windows[0])
            np.savez(path.with_name(f"{name}-source.npz"), allow_pickle=False, **{name: expected})


def _trace(model: Any, parts: dict[str, Any], tokens: list[int]) -> dict[str, tuple[Array, Array]]:
    seen: dict[str, tuple[Array, Array]] = {}
    for name, part in parts.items():

        def keep(_: Any, inputs: Any, output: Any, name: str = name) -> None:
            seen[name] = (inputs[0].numpy().copy(), output.numpy().copy())

        part.register_forward_hook(keep)
    with torch.inference_mode():
        model(torch.tensor([tokens]), use_cache=False)
    return seen


class _Graph:
    def __init__(self, dtype: type[np.floating[Any]]) -> None:
        self.dtype = dtype
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(op, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def linear(self, source: str, layer: Any, rows: slice = slice(None)) -> str:
        result = self.node("MatMul", source, self._weight(layer.weight[rows].T))
        if layer.bias is None:
            return result
        return self.node("Add", result, self._weight(layer.bias[rows]))

    def gated_mlp(self, mlp: Any, config: Any) -> None:
        activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "")
        if hasattr(mlp, "gate_up_proj") and hasattr(mlp, "down_proj"):
            half = mlp.down_proj.in_features
            gate = self.linear("x", mlp.gate_up_proj, slice(half))
            up = self.linear("x", mlp.gate_up_proj, slice(half, None))
        elif hasattr(mlp, "gate_proj"):
            gate, up = self.linear("x", mlp.gate_proj), self.linear("x", mlp.up_proj)
        else:
            raise NotImplementedError(f"the probe needs a gated MLP, not {type(mlp).__name__}")
        if activation == "silu":
            gate = self.node("Mul", gate, self.node("Sigmoid", gate))
        elif activation in ("gelu", "gelu_new", "gelu_pytorch_tanh"):
            gate = self.node("Gelu", gate, approximate="none" if activation == "gelu" else "tanh")
        else:
            raise NotImplementedError(f"the probe does not support the activation {activation!r}")
        self.linear(self.node("Mul", gate, up), mlp.down_proj)

    def finish(self, name: str, input_shape: Any, output_shape: Any, opset: int) -> onnx.ModelProto:
        helper = onnx.helper
        self._nodes[-1].output[0] = name
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info("x", element, input_shape)]
        outputs = [helper.make_tensor_value_info(name, element, output_shape)]
        graph = helper.make_graph(self._nodes, name, inputs, outputs, self._weights)
        opsets = [helper.make_opsetid("", opset)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=10, producer_name="edge-harness"
        )

    def _weight(self, tensor: Any) -> str:
        name = f"weight_{len(self._weights)}"
        values = tensor.detach().numpy().astype(self.dtype)
        self._weights.append(onnx.numpy_helper.from_array(values, name))
        return name


def _quantise(path: Path, windows: list[Array], recipe: dict[str, Any]) -> None:
    feeds = ({"x": window} for window in windows)
    quantization.quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),  # The calibration data.
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt16,
        weight_type=quantization.QuantType.QInt8,
        **recipe,
    )
