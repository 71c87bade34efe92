"""The precision that a graph computes in, read from the graph itself."""

from collections import Counter

import onnx

from .onnx_file import int_attribute, nodes_within, type_name, weight_format, weights_within

_FLOATS = {"float16": "fp16", "bfloat16": "bf16"}
_INTEGER_OPS = {"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "QGemm"}


def graph_format(model: onnx.ModelProto) -> str:
    """Return the graph's number format.

    The format is fp32, fp16 or bf16; a name such as a16w8 if the activations are quantised; or
    int4 or int8 if only the weights are quantised.
    """
    nodes = nodes_within(model.graph)
    stored = {it.name: type_name(it.data_type) for it in weights_within(model.graph)}
    stored |= {
        node.output[0]: type_name(attribute.t.data_type)
        for node in nodes
        for attribute in node.attribute
        if node.op_type == "Constant"
    }
    weights = weight_format(model)
    activations = Counter(
        _bits(_quantised_type(node, stored))
        for node in nodes
        if node.op_type == "QuantizeLinear" and node.input[0] not in stored
    )
    ops = {node.op_type for node in nodes}
    if activations:
        weight_bits = _bits(weights) if weights in ("int4", "int16") else 8
        return f"a{activations.most_common(1)[0][0]}w{weight_bits}"
    if ops & _INTEGER_OPS:
        return "a8w8"
    if ops & {"MatMulNBits", "DequantizeLinear"} and weights.startswith("int"):
        return weights
    floats = [weights] if weights.startswith(("float", "bfloat")) and stored else []
    floats += [type_name(value.type.tensor_type.elem_type) for value in model.graph.output]
    return next((_FLOATS[name] for name in floats if name in _FLOATS), "fp32")


def _quantised_type(node: onnx.NodeProto, stored: dict[str, str]) -> str:
    if len(node.input) > 2 and node.input[2] in stored:
        return stored[node.input[2]]
    return type_name(int_attribute(node, "output_dtype", onnx.TensorProto.UINT8))


def _bits(name: str) -> int:
    return 16 if "16" in name else 4 if name.endswith("int4") else 8
