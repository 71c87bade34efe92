"""Inspect an ONNX file without a runtime and without loading its external weights."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..files import check_real_file, unreadable


def read_graph(path: Path) -> onnx.ModelProto:
    check_real_file(path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, ValueError) as error:
        raise unreadable(f"{path} is not an ONNX model ({error}).") from None
    if not model.graph.output:
        raise unreadable(f"{path} is not an ONNX model: it has no outputs.")
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    names += [node.name for node in model.graph.node]
    if not all(isinstance(name, str) for name in names):  # Protobuf returns invalid UTF-8 as bytes.
        raise unreadable(f"{path} is damaged: it contains a name that is not UTF-8.")
    return model


def nodes_within(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the graph's nodes, including the nodes in If, Loop and Scan subgraphs."""
    return [node for each in graphs_within(graph) for node in each.node]


def weights_within(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Return the initializers of the graph and its subgraphs."""
    return [tensor for each in graphs_within(graph) for tensor in each.initializer]


def graphs_within(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_within(attribute.g)


def int_attribute(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def data_files(path: Path, model: onnx.ModelProto) -> list[Path]:
    """Return the files of the graph's external data, after checking that they are complete."""
    ends: dict[str, int] = {}
    for tensor in weights_within(model.graph):
        place = {entry.key: entry.value for entry in tensor.external_data}
        if file := place.get("location"):
            end = int(place.get("offset", 0)) + int(place.get("length", 0))
            ends[file] = max(end, ends.get(file, 0))
    for file, end in ends.items():
        check_real_file(path.parent / file, at_least=end)
    return [path.parent / name for name in sorted(ends)] + _compiled_files(path, model)


def _compiled_files(path: Path, model: onnx.ModelProto) -> list[Path]:
    """Return the files that hold the compiled code of the graph's EPContext nodes."""
    names = {
        attribute.s.decode(errors="replace")
        for node in nodes_within(model.graph)
        if node.op_type == "EPContext" and not int_attribute(node, "embed_mode", 1)
        for attribute in node.attribute
        if attribute.name == "ep_cache_context"
    }
    # A missing file is no error here, because the provider also searches other folders.
    return [path.parent / name for name in sorted(names) if os.path.isfile(path.parent / name)]


def weight_format(model: onnx.ModelProto) -> str:
    """Return the data type that most of the model's weights are stored in."""
    packed = (node for node in nodes_within(model.graph) if node.op_type == "MatMulNBits")
    packed_bits = {node.input[1]: int_attribute(node, "bits", 4) for node in packed}
    counts: Counter[str] = Counter()
    for tensor in weights_within(model.graph):
        bits = packed_bits.get(tensor.name)
        name = f"int{bits}" if bits else type_name(tensor.data_type).removeprefix("u")
        counts[name] += math.prod(tensor.dims) * 8 // (bits or 8)
    return max(counts, key=counts.__getitem__, default="float32")


def type_name(data_type: int) -> str:
    types = onnx.TensorProto.DataType
    name = types.Name(data_type).lower() if data_type in types.values() else "undefined"
    return {"float": "float32", "double": "float64"}.get(name, name)


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    """Return each dimension's size or name, or "" for a dimension that has neither."""
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in dims]


def named_sizes(
    values: Iterable[onnx.ValueInfoProto], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """Map each named dimension of the graph's tensors to its size in the actual shapes."""
    return {
        name: size
        for value in values
        for name, size in zip(declared_shape(value), shapes.get(value.name, ()), strict=False)
        if isinstance(name, str) and name
    }
