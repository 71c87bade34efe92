"""Rewrite a quantised graph in float32, with its own structure and scales but no rounding."""

import re

import numpy as np
import onnx
from onnx import helper

from ....worker.wire.tensors import Array
from ..formats import QUANTISED_OP
from ..onnx_file import int_attribute, nodes_within
from ..variants import NodeWriter, constants_of
from .clips import FloatClips
from .operators import as_qdq
from .weights import FloatWeights

_MOVE_VALUES = {"Gather", "Transpose", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Slice"}
_RELU6 = 6.0


class UnknownQuantisation(Exception):
    """The graph is quantised in a way that cannot be rewritten in float32."""


class Unrounder:
    """A converter from a quantised graph to the same graph in float32, without rounding.

    Each weight is replaced with the reference's float weight that it was rounded from. With
    `lossy`, a weight that has no such match gets extra noise, as large as its rounding error.
    With `saturate`, activations are still clipped to their integer range.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: FloatWeights,
        clips: FloatClips,
        lossy: bool = False,
        saturate: bool = False,
    ) -> None:
        self.can_saturate = False
        """Whether `rewrite` found an activation with a fixed range."""
        self._clips, self._saturate = clips, saturate
        self._model, self._weights, self._lossy = model, weights, lossy
        self._constants = constants_of(model)
        self._nodes = [new for node in model.graph.node for new in as_qdq(node)]
        self._makers = {name: node for node in self._nodes for name in node.output}
        self._users = {name: node for node in self._nodes for name in node.input}
        self._replaced: dict[str, Array] = {}

    def rewrite(self) -> None:
        """Change the model in place. Raise UnknownQuantisation if that is not possible."""
        graph = self._model.graph
        try:
            nodes = [new for node in self._nodes for new in self._in_float(node)]
        except (LookupError, ValueError) as error:
            raise UnknownQuantisation("a scale is not a constant of a known shape") from error
        used = {name for node in nodes_within(onnx.GraphProto(node=nodes)) for name in node.input}
        used |= {value.name for value in (*graph.input, *graph.output)}
        stored = [it for it in graph.initializer if it.name in used - self._replaced.keys()]
        stored += [onnx.numpy_helper.from_array(it, name) for name, it in self._replaced.items()]
        nodes = [node for node in nodes if node.output[0] not in self._replaced]
        inputs = [value for value in graph.input if value.name not in self._replaced]
        outputs = [onnx.ValueInfoProto(name=value.name) for value in graph.output]
        graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, outputs, stored))
        for node in nodes_within(graph):
            if QUANTISED_OP.search(node.op_type):
                raise UnknownQuantisation(f"the rounding of {node.op_type} is not known")

    def _in_float(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        add, inputs = NodeWriter(node), [*node.input, "", ""]
        match node.op_type:
            case "Mul" if all(name in self._constants for name in node.input):
                # A product of two constants is the scale of a bias, so compute it now.
                self._constants[node.output[0]] = np.multiply(
                    *(self._constants[it] for it in node.input)
                )
                return [node]
            case "QuantizeLinear":
                self._quantise(add, node)
            case "DequantizeLinear":
                self._dequantise(add, node)
            case "DynamicQuantizeLinear":
                sources = (add("Identity", inputs[0]), add.constant(1), add.constant(0))
                pairs = zip(sources, node.output, strict=True)
                return [*add.nodes, *(helper.make_node("Identity", [a], [b]) for a, b in pairs)]
            case "MatMulInteger" | "ConvInteger":
                operands = [self._integer_operand(add, node, index) for index in (0, 1)]
                add(node.op_type.removesuffix("Integer"), *operands, like=node.attribute)
            case "MatMulNBits":
                product = add("MatMul", inputs[0], add.constant(self._unpacked(node)))
                if bias := [*inputs, ""][5]:
                    add("Add", product, bias)
            case _:
                return [node]
        return add.finish()

    def _quantise(self, add: NodeWriter, node: onnx.NodeProto) -> None:
        scale, zero = self._parameters(node)
        if (weights := self._constants.get(node.input[0])) is not None:
            # The file stores these weights as floats, and the graph quantises them.
            low, high = self._range(node)
            self._constants[node.output[0]] = np.clip(np.rint(weights / scale) + zero, low, high)
            add.constant(self._constants[node.output[0]])
            return
        if scale.size > 1:
            raise UnknownQuantisation("its activations have a scale for each channel")
        low, high = self._range(node)
        steps = add("Add", add("Div", node.input[0], add.constant(scale)), add.constant(zero))
        self.can_saturate = True
        # Restore a Relu or Clip that the quantiser replaced with the integer range's clipping.
        least, most = -np.inf, np.inf
        first, last = (float((it - zero) * scale) for it in (low, high))
        if clip := self._clips.folded_into(node, first, last, float(scale)):
            least, most = (float(it / scale + zero) for it in clip)
        elif zero == low:
            least, most = low, high if np.isclose((high - low) * scale, _RELU6, 1e-4) else most
        if self._saturate:
            least, most = max(least, low), min(most, high)
        if least > -np.inf:
            steps = add("Max", steps, add.constant(least))
        if most < np.inf:
            add("Min", steps, add.constant(most))

    def _dequantise(self, add: NodeWriter, node: onnx.NodeProto) -> None:
        (scale, zero), source = self._parameters(node), node.input[0]
        if source in self._constants:
            add.constant(self._restored(source, scale, zero))
            return
        if scale.size > 1:
            raise UnknownQuantisation("its activations have a scale for each channel")
        for _ in self._nodes:  # An embedding table is dequantised after its Gather.
            if source not in self._makers or self._makers[source].op_type not in _MOVE_VALUES:
                break
            source = self._makers[source].input[0]
        if source in self._constants and source not in self._replaced:
            self._replaced[source] = self._restored(source, scale, zero) / scale + zero
        add("Mul", add("Sub", add.cast(node.input[0]), add.constant(zero)), add.constant(scale))

    def _integer_operand(self, add: NodeWriter, node: onnx.NodeProto, index: int) -> str:
        name, zero_name = node.input[index], [*node.input, "", ""][index + 2]
        if name not in self._constants:
            return add("Sub", add.cast(name), add.cast(zero_name)) if zero_name else add.cast(name)
        # The result is cast to float, and multiplied by the product of the operands' scales.
        rescale = self._users[self._users[node.output[0]].output[0]]
        products = (self._makers[it] for it in rescale.input if it in self._makers)
        factors = [it for each in products if each.op_type == "Mul" for it in each.input]
        (scale,) = (self._constants[it] for it in factors if it in self._constants)
        zero = self._constants[zero_name].astype(np.float32) if zero_name else np.zeros(())
        if node.op_type == "ConvInteger":
            shape = (-1, *[1] * (self._constants[name].ndim - 1))
            scale, zero = scale.reshape(shape), zero.reshape(shape)
        return add.constant(self._restored(name, scale, zero) / scale)

    def _unpacked(self, node: onnx.NodeProto) -> Array:
        """Return a MatMulNBits node's weights, which are packed in blocks, low bits first."""
        bits, width = int_attribute(node, "bits", 4), int_attribute(node, "N")
        depth, block = int_attribute(node, "K"), int_attribute(node, "block_size")
        packed, scales, zeros, groups = [*node.input, "", ""][1:5]
        if groups or self._constants[scales].dtype != np.float32:
            raise UnknownQuantisation("its MatMulNBits has reordered groups or float16 scales")

        def unpack(name: str) -> Array:
            values = self._constants[name].reshape(width, -1, 1)
            if values.dtype == np.uint8:
                values = values >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
            return np.asarray(values.reshape(width, -1), np.float32)

        step = unpack(scales).repeat(block, 1)[:, :depth]
        zero = unpack(zeros).repeat(block, 1)[:, :depth] if zeros else 1 << bits - 1
        values = (unpack(packed)[:, :depth] - zero) * step
        return self._weights.restore(packed, values.T, step.T, self._lossy)

    def _restored(self, name: str, scale: Array, zero: Array) -> Array:
        values = np.asarray((self._constants[name].astype(np.float32) - zero) * scale, np.float32)
        return self._weights.restore(name, values, scale, self._lossy)

    def _parameters(self, node: onnx.NodeProto) -> tuple[Array, Array]:
        """Return the node's scale and zero point, shaped to broadcast over its first input."""
        scale, zero_name = self._constants[node.input[1]], [*node.input, ""][2]
        if scale.dtype != np.float32:
            raise UnknownQuantisation(f"its scales are {scale.dtype}")
        zero = self._constants[zero_name].astype(np.float32) if zero_name else np.zeros_like(scale)
        if scale.size == 1:
            return scale.reshape(()), zero.reshape(())
        shape, axis = self._constants[node.input[0]].shape, int_attribute(node, "axis", 1)
        if block := int_attribute(node, "block_size"):
            blocks = np.arange(shape[axis]) // block
            return scale.take(blocks, axis), zero.take(blocks, axis)
        along_axis = [1] * len(shape)
        along_axis[axis] = -1
        return scale.reshape(along_axis), zero.reshape(along_axis)

    def _range(self, node: onnx.NodeProto) -> tuple[int, int]:
        dtype = helper.tensor_dtype_to_np_dtype(
            int_attribute(node, "output_dtype") or onnx.TensorProto.UINT8
        )
        if zero_name := [*node.input, ""][2]:
            dtype = self._constants[zero_name].dtype
        if not (found := re.fullmatch(r"(u?)int(\d+)", dtype.name)):
            raise UnknownQuantisation(f"it rounds to {dtype.name}")
        count = 1 << int(found[2])
        return (0, count - 1) if found[1] else (-count // 2, count // 2 - 1)
