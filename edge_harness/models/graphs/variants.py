"""Make a graph's runs comparable: replace its random operators, and output its TopK scores."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...worker.wire.tensors import Array
from .onnx_file import graphs_within, int_attribute

RANDOM_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"}
_NOISE_VALUES = 65521  # A prime, so that the rows of a large tensor do not repeat.
_ROW_STEP = 40493  # The golden section of the table, which spreads the rows evenly.
_FIRST_AXIS = helper.make_attribute("axis", 0)
_KEEP_ORDER = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}


class NodeWriter:
    """A builder for the nodes and constants that replace one node of a graph."""

    def __init__(self, replaced: onnx.NodeProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._output, self._op = replaced.output[0], replaced.op_type

    def __call__(self, op: str, *inputs: str, like: Sequence[onnx.AttributeProto] = ()) -> str:
        """Add a node with the attributes in `like`, and return the name of its output."""
        output = f"{self._output}#{self._op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output]))
        self.nodes[-1].attribute.extend(like)
        return output

    def constant(self, value: object, dtype: type = np.float32) -> str:
        tensor = numpy_helper.from_array(np.asarray(value, dtype))
        return self("Constant", like=[helper.make_attribute("value", tensor)])

    def cast(self, value: str, to: int = onnx.TensorProto.FLOAT) -> str:
        return self("Cast", value, like=[helper.make_attribute("to", to)])

    def finish(self) -> list[onnx.NodeProto]:
        """Give the last node the replaced node's output, and return all the nodes."""
        self.nodes[-1].output[0] = self._output
        return self.nodes


def fix_noise(model: onnx.ModelProto) -> None:
    """Replace each random operator with a lookup in a fixed table of random values.

    A seed is not enough, because each provider has its own generator.
    """
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {
        value.name: value.type.tensor_type.elem_type
        for graph in graphs_within(inferred)
        for value in (*graph.value_info, *graph.output)
    }
    # Change the innermost graphs first, because copying a node also copies its subgraphs.
    for graph in reversed(list(graphs_within(model.graph))):
        nodes = [
            new
            for node in graph.node
            for new in (_table_noise(node, types) if node.op_type in RANDOM_OPS else [node])
        ]
        del graph.node[:]
        graph.node.extend(nodes)


def _table_noise(node: onnx.NodeProto, types: dict[str, int]) -> list[onnx.NodeProto]:
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    random, add = np.random.default_rng(0), NodeWriter(node)
    if "Normal" in node.op_type:
        table = random.normal(given.get("mean", 0), given.get("scale", 1), _NOISE_VALUES)
    else:
        table = random.uniform(given.get("low", 0), given.get("high", 1), _NOISE_VALUES)
    shape = add("Shape", node.input[0]) if node.input else add.constant(given["shape"], np.int64)
    zero, one, period = (add.constant(it, np.int64) for it in (0, 1, _NOISE_VALUES))
    count = add("Size", add("Expand", add.constant(0), shape))
    # A row starts at a fixed place in the table, so padding the rows does not change their noise.
    sizes = add("Concat", add.constant([1], np.int64), shape, like=[_FIRST_AXIS])
    width, flat = add("Gather", sizes, add.constant(-1, np.int64)), add("Range", zero, count, one)
    starts = add("Mul", add("Div", flat, width), add.constant(_ROW_STEP, np.int64))
    positions = add("Mod", add("Add", starts, add("Mod", flat, width)), period)
    noise = add("Reshape", add("Gather", add.constant(table), positions), shape)
    if node.op_type == "Bernoulli":
        noise = add("Less", noise, add.cast(node.input[0]))
    add.cast(noise, types.get(node.output[0]) or given.get("dtype", onnx.TensorProto.FLOAT))
    return add.finish()


def ranked_outputs(model: onnx.ModelProto) -> Iterator[tuple[str, tuple[str, int]]]:
    """Yield (output, (scores tensor, axis)) for each output of TopK, ArgMax or ArgMin indices."""
    makers = {name: node for node in model.graph.node for name in node.output}
    for output in model.graph.output:
        name = output.name
        for _ in makers:  # The loop is bounded, because a damaged graph may have a cycle.
            if name not in makers or makers[name].op_type not in _KEEP_ORDER:
                break
            name = makers[name].input[0]
        node = makers.get(name)
        if node and node.op_type in ("ArgMax", "ArgMin", "TopK") and name == node.output[-1]:
            axis = int_attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            yield output.name, (node.input[0], axis)


def expose(model: onnx.ModelProto, tensor: str, as_name: str) -> None:
    """Add an internal tensor to the graph's outputs, under the name `as_name`."""
    model.graph.node.append(helper.make_node("Identity", [tensor], [as_name]))
    model.graph.output.append(onnx.ValueInfoProto(name=as_name))


def constants_of(model: onnx.ModelProto) -> dict[str, Array]:
    """Return the main graph's initializers and constants. External data must be loaded."""
    found = {it.name: numpy_helper.to_array(it) for it in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            found[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        elif node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found
