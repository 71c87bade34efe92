"""Rewrite each integer operator as DequantizeLinear, a float operator and QuantizeLinear."""

import onnx
from onnx import helper

from ..variants import NodeWriter

_ELEMENTWISE = ("Add", "Mul", "Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool")
_OPERANDS = {
    **{f"QLinear{op}": 2 if op in ("Add", "Mul") else 1 for op in _ELEMENTWISE},
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), 2),
}


def as_qdq(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return an integer operator in its QDQ form, and any other node unchanged."""
    is_channels_last = any(it.name == "channels_last" and it.i for it in node.attribute)
    if node.op_type not in _OPERANDS or is_channels_last:
        return [node]
    add, op = NodeWriter(node), node.op_type.removeprefix("QLinear").removeprefix("Q")
    inputs, count = [*node.input, "", "", ""], _OPERANDS[node.op_type]
    is_transposed = any(it.name == "transB" and it.i for it in node.attribute)
    axis = [helper.make_attribute("axis", 0 if op == "Conv" or is_transposed else -1)]
    operands = [
        add("DequantizeLinear", *inputs[3 * n : 3 * n + 3], like=axis) for n in range(count)
    ]
    scale, zero, bias = inputs[3 * count : 3 * count + 3]
    if op == "Gemm":
        bias, scale, zero = scale, zero, bias
    if bias:
        step = add("Mul", inputs[1], inputs[4])
        operands.append(
            add("DequantizeLinear", bias, step, like=[helper.make_attribute("axis", 0)])
        )
    result = add(op, *operands, like=[it for it in node.attribute if it.name != "channels_last"])
    if scale:
        add("QuantizeLinear", result, scale, zero)
    return add.finish()
