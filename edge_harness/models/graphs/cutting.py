"""Cut subgraphs out of an ONNX graph. The weights stay in one file, which every cut refers to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import external_data_helper, helper, numpy_helper

from ...worker.wire.tensors import Array
from .onnx_file import graphs_within, weights_within

_INLINE_BYTES = 1024  # Shape inference reads small constants, and cannot read external data.
_ALIGNMENT = 64
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # Before it, each initializer had to be an input too.


@dataclass(frozen=True)
class Cone:
    """The nodes that compute some tensors, and the tensors that those nodes must be given."""

    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Cuttable:
    """A graph whose large weights are in `folder`. Nodes that no output needs are left out."""

    def __init__(self, model: onnx.ModelProto, folder: Path, fed: Iterable[str]) -> None:
        """`fed` names the inputs that get a value, which then replaces any initializer."""
        self.model, self.folder, self.fed = model, folder, set(fed)
        self.outputs = tuple(value.name for value in model.graph.output)
        self.stored = {it.name: it for it in model.graph.initializer if it.name not in self.fed}
        self._declared = {value.name: value for value in model.graph.value_info}
        self.nodes = _depth_first(model.graph)
        self.reads = [_reads(node) for node in self.nodes]
        self.makers = {it: n for n, node in enumerate(self.nodes) for it in node.output if it}
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.constants = set(self.stored)
        """The tensors whose values depend only on weights and on shapes."""
        for number, (node, names) in enumerate(zip(self.nodes, self.reads, strict=True)):
            for name in names:
                self.readers[name].append(number)
            if reads_only_a_shape(node) or self.constants.issuperset(names):
                self.constants.update(node.output)

    def maker(self, tensor: str) -> onnx.NodeProto | None:
        return self.nodes[self.makers[tensor]] if tensor in self.makers else None

    def cone(self, outputs: Iterable[str], is_given: Callable[[str], bool]) -> Cone:
        """Walk back from `outputs` to the graph's inputs and the tensors that are given."""
        wanted = tuple(dict.fromkeys(outputs))
        nodes, inputs, seen, pending = set(), [], set(wanted), list(wanted)
        own = set(wanted)
        while pending:
            name = pending.pop()
            if name in self.fed or (name not in own and name in self.makers and is_given(name)):
                inputs.append(name)
            elif name in self.makers:
                nodes.add(self.makers[name])
                pending += (new := [it for it in self.reads[self.makers[name]] if it not in seen])
                seen.update(new)
        made = {name for number in nodes for name in self.nodes[number].output}
        return Cone(tuple(sorted(nodes)), tuple(sorted(set(inputs) - made)), wanted)

    def cut(self, cone: Cone, values: Mapping[str, Array]) -> onnx.ModelProto:
        """Return the cone as a model with static shapes. `values` has at least its inputs.

        A shape that comes from outside the cone becomes a constant. As an input, it would make the
        cut dynamic, and an NPU would not take it.
        """
        shapes = [it for it in cone.inputs if reads_only_a_shape(self.maker(it))]
        nodes = [self.nodes[number] for number in cone.nodes]
        used = {*cone.outputs, *(name for number in cone.nodes for name in self.reads[number])}
        sparse = self.model.graph.sparse_initializer
        graph = helper.make_graph(
            nodes,
            self.model.graph.name or "cut",
            [_describe(name, values) for name in cone.inputs if name not in shapes],
            [_describe(name, values) for name in cone.outputs],
            [*self.weights_of(cone), *(numpy_helper.from_array(values[it], it) for it in shapes)],
            sparse_initializer=[it for it in sparse if it.values.name in used],
            value_info=[
                self._declared[name]
                for node in nodes
                for name in node.output
                if name in self._declared and name not in cone.outputs
            ],
        )
        version = max(self.model.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
        return helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=version)

    def weights_of(self, cone: Cone) -> list[onnx.TensorProto]:
        names = [*cone.outputs, *(name for number in cone.nodes for name in self.reads[number])]
        return [self.stored[name] for name in dict.fromkeys(names) if name in self.stored]

    def with_weights(self, cut: onnx.ModelProto) -> onnx.ModelProto:
        """Load the weights into the cut, which then needs no other file."""
        onnx.load_external_data_for_model(cut, str(self.folder))
        return cut

    def array(self, name: str) -> Array:
        tensor = onnx.TensorProto()  # Reading external data changes the tensor.
        tensor.CopyFrom(self.stored[name])
        return numpy_helper.to_array(tensor, str(self.folder))


def reads_only_a_shape(node: onnx.NodeProto | None) -> bool:
    return node is not None and node.op_type in ("Shape", "Size")


def move_weights(model: onnx.ModelProto, data_folder: Path, target: Path) -> onnx.ModelProto:
    """Write the large weights to `target` one at a time, and return a model that refers to them."""
    for graph in reversed(list(graphs_within(model.graph))):
        _store_constants(graph)
    with target.open("wb") as file:
        for tensor in weights_within(model.graph):
            data = _raw_data(tensor, data_folder)
            if len(data) > _INLINE_BYTES:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                tensor.raw_data = b""
                external_data_helper.set_external_data(tensor, target.name, file.tell(), len(data))
                tensor.ClearField("raw_data")
                file.write(data)
            elif external_data_helper.uses_external_data(tensor):
                tensor.raw_data, tensor.data_location = data, onnx.TensorProto.DEFAULT
                del tensor.external_data[:]
    # Protobuf frees a cleared field only together with its whole message.
    return onnx.ModelProto.FromString(model.SerializeToString())


def _raw_data(tensor: onnx.TensorProto, folder: Path) -> bytes:
    if not external_data_helper.uses_external_data(tensor):
        return tensor.raw_data
    loaded = onnx.TensorProto()
    loaded.CopyFrom(tensor)
    external_data_helper.load_external_data_for_tensor(loaded, str(folder))
    return loaded.raw_data


def _store_constants(graph: onnx.GraphProto) -> None:
    """Turn Constant nodes into initializers, as ONNX Runtime does when it loads a graph."""
    outputs = {value.name for value in graph.output}
    for number in reversed(range(len(graph.node))):
        node = graph.node[number]
        is_tensor = node.op_type == "Constant" and any(it.HasField("t") for it in node.attribute)
        if is_tensor and node.output[0] not in outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[number]


def _describe(name: str, values: Mapping[str, Array]) -> onnx.ValueInfoProto:
    if name not in values:
        return onnx.ValueInfoProto(name=name)
    kind = helper.np_dtype_to_tensor_dtype(values[name].dtype)
    return helper.make_tensor_value_info(name, kind, values[name].shape)


def _reads(node: onnx.NodeProto) -> list[str]:
    """Return the node's inputs, and the outer tensors that its branches or its body read."""
    names = list(node.input)
    for graph in (it.g for it in node.attribute if it.HasField("g")):
        own = {value.name for value in graph.input} | {it.name for it in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in _reads(inner)]
        names += [it for it in (*used, *(value.name for value in graph.output)) if it not in own]
    return list(dict.fromkeys(filter(None, names)))


def _depth_first(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Sort the nodes so that a chain stays together, whatever order the exporter wrote them in."""
    nodes = list(graph.node)
    makers = {name: number for number, node in enumerate(nodes) for name in node.output}
    ordered, seen = [], set()
    pending = [(makers[it.name], False) for it in reversed(graph.output) if it.name in makers]
    while pending:
        number, is_ready = pending.pop()
        if is_ready:
            ordered.append(nodes[number])
        elif number not in seen:
            seen.add(number)
            pending.append((number, True))
            pending += [(makers[it], False) for it in _reads(nodes[number])[::-1] if it in makers]
    return ordered
