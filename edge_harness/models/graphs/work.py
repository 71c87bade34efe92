"""Count the multiply-adds of each node of a graph, for the shapes of a real run."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from .onnx_file import declared_shape, int_attribute, named_sizes, nodes_within, type_name

Shape = tuple[int, ...]

_LARGEST_KEPT_TENSOR = 1024  # Shape inference reads small constants, never weights.
_PACKED_RANK = 5  # The rank of packed keys and values: batch, length, heads, part, width.
_PAST_KEYS = {"Attention": 4, "MultiHeadAttention": 6}  # The input index of the past keys.


@dataclass(frozen=True)
class NodeWork:
    name: str
    op: str
    multiply_adds: int | None
    """The node's multiply-adds, or None if they cannot be counted."""
    dtype: str | None = None
    """The data type of the node's first input."""
    is_static: bool = True
    is_quantised: bool = False
    outputs: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    input_sizes: Mapping[str, tuple[Shape, int]] = field(default_factory=dict, compare=False)
    """The shape and the bytes of each input for which they are known."""


@dataclass(frozen=True)
class _Node:
    proto: onnx.NodeProto
    shapes: Mapping[str, Shape]

    def input(self, index: int) -> Shape:
        return self.shapes[self.proto.input[index]]

    def has_input(self, index: int) -> bool:
        return any(self.proto.input[index : index + 1])

    @property
    def outputs(self) -> int:
        return math.prod(self.shapes[self.proto.output[0]])


def _matmul(node: _Node) -> int:
    return node.outputs * node.input(0)[-2 if int_attribute(node.proto, "transA") else -1]


def _convolution(weights: int) -> Callable[[_Node], int]:
    return lambda node: node.outputs * math.prod(node.input(weights)[1:])


def _attention(node: _Node) -> int:
    """Count an attention node's multiply-adds. A KV cache updated in place counts as empty."""
    op, is_standard = node.proto.op_type, node.proto.domain != "com.microsoft"
    if op == "Attention" and not is_standard:  # This operator includes the QKV projection.
        projection = math.prod(node.input(0)[:-1]) * math.prod(node.input(1))
        return projection + 2 * node.outputs * node.input(0)[-2]
    keys = node.input(1 if node.has_input(1) else 0)
    length = keys[1 if len(keys) == _PACKED_RANK else -2]
    if (past := _PAST_KEYS.get(op)) and node.has_input(past):
        length += node.input(past)[-2]
    return 2 * node.outputs * length


def _recurrence(node: _Node) -> int:
    steps = math.prod(node.input(0)[:2])
    return steps * (math.prod(node.input(1)) + math.prod(node.input(2)))


def _einsum(node: _Node) -> int:
    equation = next(each.s.decode() for each in node.proto.attribute if each.name == "equation")
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for index, term in enumerate(terms):
        shape, (head, dots, tail) = node.input(index), term.partition("...")
        middle = math.prod(shape[len(head) : len(shape) - len(tail)])
        sizes |= dict(
            zip(head + tail, shape[: len(head)] + shape[len(shape) - len(tail) :], strict=False)
        )
        sizes[dots] = max(middle, sizes.get(dots, 1))
    return math.prod(sizes.values()) if len(terms) > 1 else 0


_COSTS: dict[str, Callable[[_Node], int]] = {
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "MatMulNBits"), _matmul),
    **dict.fromkeys(("MatMulInteger", "QLinearMatMul", "DynamicQuantizeMatMul", "QGemm"), _matmul),
    **dict.fromkeys(("Conv", "ConvInteger", "FusedConv", "DeformConv"), _convolution(weights=1)),
    **dict.fromkeys(("GroupQueryAttention", "MultiHeadAttention", "Attention"), _attention),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrence),
    "QLinearConv": _convolution(weights=3),
    "ConvTranspose": lambda node: math.prod(node.input(0)) * math.prod(node.input(1)[1:]),
    "Einsum": _einsum,
}
_HEAVY = re.compile("MatMul|Gemm|Conv|Attention|MoE|LSTM|EPContext|TreeEnsemble|SVM|Linear[CR]")
_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")


def weigh_nodes(
    model: onnx.ModelProto,
    input_shapes: Mapping[str, Sequence[int]],
    seen_outputs: Mapping[str, Sequence[Sequence[int]]] | None = None,
    calls: Mapping[str, int] | None = None,
) -> list[NodeWork]:
    """Return the work of every node except constants. Large weights are removed from `model`.

    `seen_outputs` has each node's output shapes from a profiled run, for the shapes that inference
    misses. `calls` has the number of times that each node ran.
    """
    nodes = nodes_within(model.graph)
    shapes, types = _infer(model, input_shapes)
    static = set(shapes)
    for node in nodes:
        seen = map(tuple, (seen_outputs or {}).get(node.name, ()))
        shapes.update(zip(filter(None, node.output), seen, strict=False))
    dequantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    repeats = {name: (calls or {}).get(name) for name in _in_loops(nodes)}
    return [
        NodeWork(
            node.name,
            node.op_type,
            _repeated(_multiply_adds(_Node(node, shapes)), repeats.get(node.name, 1)),
            dtype=types.get(node.input[0]) if node.input else None,
            is_static=static.issuperset(filter(None, node.input)),
            is_quantised=not dequantised.isdisjoint(node.input),
            outputs=tuple(node.output),
            inputs=tuple(node.input),
            input_sizes={
                name: (shapes[name], math.prod(shapes[name]) * _bits(types[name]) // 8)
                for name in node.input
                if name in shapes and name in types
            },
        )
        for node in nodes
        if node.op_type != "Constant"
    ]


def may_be_heavy(op: str) -> bool:
    """Return whether the operator may do a significant number of multiply-adds."""
    return op in _COSTS or bool(_HEAVY.search(op))


def _bits(dtype: str) -> int:
    return int(found[0]) if (found := re.search(r"\d+", dtype)) else 8


def _in_loops(nodes: list[onnx.NodeProto]) -> set[str]:
    loops = (node for node in nodes if node.op_type in ("Loop", "Scan", "SequenceMap"))
    bodies = (each.g for loop in loops for each in loop.attribute if each.HasField("g"))
    return {node.name for body in bodies for node in nodes_within(body)}


def _repeated(multiply_adds: int | None, times: int | None) -> int | None:
    return multiply_adds and times and multiply_adds * times


def _multiply_adds(node: _Node) -> int | None:
    op = node.proto.op_type
    if op not in _COSTS:  # The cost of a heavy operator is unknown, not zero.
        return None if may_be_heavy(op) or node.proto.domain not in _KNOWN_DOMAINS else 0
    try:
        return _COSTS[op](node)
    except (LookupError, StopIteration):
        return None


def _infer(
    model: onnx.ModelProto, inputs: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Shape], dict[str, str]]:
    """Return the tensor shapes and types that can be inferred without running the graph."""
    graph = model.graph
    # ONNX cannot infer custom operators, but exporters record their shapes with named dimensions.
    sizes = named_sizes(graph.input, inputs)
    for value in (*graph.input, *graph.value_info, *graph.output):
        for index, dim in enumerate(value.type.tensor_type.shape.dim):
            if value.name in inputs:
                dim.dim_value = inputs[value.name][index]
            elif dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _LARGEST_KEPT_TENSOR:
            tensor.ClearField("raw_data")
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph

    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    types = {tensor.name: type_name(tensor.data_type) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        types[value.name] = type_name(value.type.tensor_type.elem_type)
        dims = declared_shape(value)
        known = tuple(dim for dim in dims if isinstance(dim, int) and dim >= 0)
        if value.type.tensor_type.HasField("shape") and len(known) == len(dims):
            shapes[value.name] = known
    return shapes, types
