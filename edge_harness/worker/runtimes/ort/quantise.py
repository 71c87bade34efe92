"""Quantise a model's graphs with ONNX Runtime's static quantiser."""

import operator
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir
from onnx_ir.passes.common import IdentityEliminationPass
from onnxruntime import quantization

from ...service import Service, queued
from ...wire.inference import QuantiseGraphs

_ACTIVATIONS = {"a8w8": quantization.QuantType.QUInt8, "a16w8": quantization.QuantType.QUInt16}


class Quantise(Service):
    packages = ("onnxruntime", "onnx")

    @queued
    def export(self, call: QuantiseGraphs) -> None:
        for name, path in call.graphs.items():
            calls = sorted(Path(call.checkpoint).glob(f"{name}-[0-9]*-inputs.npz"))
            _quantise(path, Path(call.output, f"{name}.onnx"), calls, call)


def _quantise(source: str, target: Path, calls: list[Path], call: QuantiseGraphs) -> None:
    feeds = accumulate((dict(np.load(path)) for path in calls), operator.or_)
    # The quantiser writes files beside a model that it is given by path.
    loaded = onnx_ir.from_proto(onnx.load(source))
    # PyTorch's exporter shares equal biases through Identity nodes. The quantiser would then give
    # them all the first one's scale, and an NPU would add wrong values.
    model = onnx_ir.to_proto(IdentityEliminationPass()(loaded).model)
    # An attention mask adds about -1e38 to the scores, and no integer range can hold that.
    has_attention = sum(node.op_type == "Softmax" for node in model.graph.node) > 1
    quantization.quantize_static(
        model,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),  # The calibration data.
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=["Conv", "Gemm", "MatMul"] if has_attention else None,
        per_channel=True,
        activation_type=_ACTIVATIONS[call.precision],
        reduce_range=call.in_7_bits,
        weight_type=quantization.QuantType.QInt8,
    )
