"""The tiny graph that `doctor` runs: one MatMul with static shapes, which every provider takes."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..samples import SampleGraph

_ROWS, _WIDTH = 64, 256


def write_matmul(folder: Path, precision: str | None) -> SampleGraph:
    """Write the graph in a probe's format. A16W8 is quantised per tensor."""
    dtype = np.dtype(np.float16 if precision == "fp16" else np.float32)
    weight = np.random.default_rng(0).integers(-127, 128, (_WIDTH, _WIDTH), np.int8)
    weight_scale = np.float32(1 / 1024)
    if is_quantised := str(precision).startswith("a16w8"):
        nodes = [
            helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["x_q"], "quantise_x"),
            helper.make_node("DequantizeLinear", ["x_q", "scale", "zero"], ["x_f"], "restore_x"),
            helper.make_node("DequantizeLinear", ["w", "w_scale", "w_zero"], ["w_f"], "restore_w"),
            helper.make_node("MatMul", ["x_f", "w_f"], ["y_f"], "matmul"),
            helper.make_node("QuantizeLinear", ["y_f", "scale", "zero"], ["y_q"], "quantise_y"),
            helper.make_node("DequantizeLinear", ["y_q", "scale", "zero"], ["y"], "restore_y"),
        ]
        constants = {"w": weight, "w_scale": weight_scale, "w_zero": np.int8(0)}
        constants |= {"scale": np.float32(1 / 4096), "zero": np.uint16(1 << 15)}
    else:
        nodes = [helper.make_node("MatMul", ["x", "w"], ["y"], "matmul")]
        constants = {"w": (weight * weight_scale).astype(dtype)}
    element = helper.np_dtype_to_tensor_dtype(dtype)
    x, y = (helper.make_tensor_value_info(name, element, [1, _ROWS, _WIDTH]) for name in "xy")
    stored = [numpy_helper.from_array(np.asarray(it), name) for name, it in constants.items()]
    opset = helper.make_opsetid("", 21 if is_quantised else 17)  # 16-bit QDQ needs opset 21.
    graph = helper.make_graph(nodes, "sample", [x], [y], stored)
    path = folder / "sample.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=10), path)
    return SampleGraph(path)
