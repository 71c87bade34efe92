"""The precision that a graph computes in, read from the graph itself."""

import math
import re
from collections import Counter

import onnx

from .onnx_file import int_attribute, nodes_within, type_name, weight_format, weights_within

QUANTISED_OP = re.compile("uantize|Integer|NBits|Bnb4|^Q[A-Z]")
_FLOATS = {"float16": "fp16", "bfloat16": "bf16"}
_HEAVY_OP = re.compile("MatMul|Gemm|Conv|Attention|LSTM|GRU|Einsum")
_MOVES_VALUES = {"Transpose", "Reshape", "Identity", "Cast", "Flatten", "Squeeze", "Unsqueeze"}


def graph_format(model: onnx.ModelProto) -> str:
    """Return the graph's number format.

    The format is fp32, fp16 or bf16; a name such as a16w8 if the activations are quantised; or
    int4 or int8 if only the weights are quantised. Most of the compute must be quantised.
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
    both, weights_only = _quantised_shares(model)
    if both >= 0.5:
        weight_bits = _bits(weights) if weights in ("int4", "int16") else 8
        return f"a{activations.most_common(1)[0][0] if activations else 8}w{weight_bits}"
    if both + weights_only >= 0.5 and weights.startswith("int"):
        return weights
    floats = [weights] if weights.startswith(("float", "bfloat")) and stored else []
    floats += [type_name(value.type.tensor_type.elem_type) for value in model.graph.output]
    return next((_FLOATS[name] for name in floats if name in _FLOATS), "fp32")


def _quantised_shares(model: onnx.ModelProto) -> tuple[float, float]:
    """Return the shares of compute with both operands quantised, and with only the weights.

    A node's compute is estimated from the size of its weights, so no input shapes are needed.
    """
    nodes = nodes_within(model.graph)
    sizes = {it.name: math.prod(it.dims) for it in weights_within(model.graph)}
    dequantised: set[str] = set()
    for node in nodes:
        if node.input and (node.op_type in _MOVES_VALUES or "uantizeLinear" in node.op_type):
            sizes[node.output[0]] = sizes.get(node.input[0], 0)
            if node.op_type == "DequantizeLinear" or node.input[0] in dequantised:
                dequantised.add(node.output[0])
    computing = [it for it in nodes if it.input and it.output[0] not in sizes]
    heavy = [node for node in computing if _HEAVY_OP.search(node.op_type)]
    work: Counter[str] = Counter()
    for node in heavy or computing:
        operands = [name in dequantised for name in node.input[: 2 if heavy else 1]]
        size = max(1, *(sizes.get(name, 0) for name in node.input))
        if node.op_type == "MatMulNBits":
            kind, size = "weights", int_attribute(node, "K") * int_attribute(node, "N") or size
        elif all(operands) or QUANTISED_OP.search(node.op_type):
            kind = "both"
        else:
            kind = "weights" if operands[-1] else "float"
        work[kind] += size
    return work["both"] / (work.total() or 1), work["weights"] / (work.total() or 1)


def _quantised_type(node: onnx.NodeProto, stored: dict[str, str]) -> str:
    if len(node.input) > 2 and node.input[2] in stored:
        return stored[node.input[2]]
    return type_name(int_attribute(node, "output_dtype", onnx.TensorProto.UINT8))


def _bits(name: str) -> int:
    return 16 if "16" in name else 4 if name.endswith("int4") else 8
