"""Divide a graph into steps: the smallest parts that a provider runs as it does in the whole."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx

from ....models.graphs.cutting import Cone, Cuttable, reads_only_a_shape
from ....models.graphs.formats import QUANTISED_OP
from ....models.graphs.inputs import is_supported


@dataclass(frozen=True)
class Step:
    """A node with its weights and, in a quantised graph, with its DQ and Q nodes."""

    node: onnx.NodeProto
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_quantised: bool


class Steps:
    """A graph's steps, in an order in which they can run. A set of steps is a list of indices."""

    def __init__(self, graph: Cuttable) -> None:
        self.graph, own = graph, _own_nodes(graph)
        self._boundaries = {name for _, writes in own for name in writes}
        self.all: list[Step] = []
        self._readers: dict[str, list[int]] = defaultdict(list)
        for node, writes in own:
            cone = graph.cone(writes, self._boundaries.__contains__)
            is_quantised = any(QUANTISED_OP.search(graph.nodes[it].op_type) for it in cone.nodes)
            for name in cone.inputs:
                self._readers[name].append(len(self.all))
            self.all.append(Step(node, cone.inputs, writes, is_quantised))

    def cone(self, steps: Collection[int]) -> Cone:
        """Return the steps as one cut. Its outputs are all that the rest of the graph reads."""
        chosen = set(steps)
        inner = {name for step in steps for name in self.all[step].writes}
        outputs = [
            name
            for step in steps
            for name in self.all[step].writes
            if name in self.graph.outputs or not chosen.issuperset(self._readers[name])
        ]
        return self.graph.cone(outputs, lambda it: it in self._boundaries and it not in inner)

    def names(self, steps: Iterable[int]) -> list[str]:
        return [self.all[step].node.name for step in steps]


def _own_nodes(graph: Cuttable) -> list[tuple[onnx.NodeProto, tuple[str, ...]]]:
    """Return the node of each step, with the tensors that the step gives to other steps.

    The other nodes are copied into each cut that needs them.
    """
    unsendable, own, absorbed = unsendable_tensors(graph), [], set()
    for number, node in enumerate(graph.nodes):
        used = [it for it in node.output if graph.readers[it] or it in graph.outputs]
        is_constant = graph.constants.issuperset(used) and not reads_only_a_shape(node)
        is_shared = is_constant or node.op_type == "DequantizeLinear" or unsendable & set(used)
        if number in absorbed or (is_shared and set(used).isdisjoint(graph.outputs)):
            continue
        writes = []
        for name in (it for it in used if it not in unsendable):
            readers = [graph.nodes[it] for it in graph.readers[name]]
            rounded = [it.output[0] for it in readers if it.op_type == "QuantizeLinear"]
            is_plain = all(graph.constants.issuperset(it.input[1:]) for it in readers)
            is_absorbed = len(rounded) == len(readers) and is_plain and name not in graph.outputs
            if is_absorbed and unsendable.isdisjoint(rounded):
                absorbed.update(graph.readers[name])
                writes += rounded
            else:
                writes.append(name)
        own.append((node, tuple(writes)))
    return own


def unsendable_tensors(graph: Cuttable) -> set[str]:
    """Return the inner tensors that numpy cannot hold, such as sequences and bfloat16."""
    inferred = graph.model
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = onnx.shape_inference.infer_shapes(graph.model)
    return {
        value.name
        for value in inferred.graph.value_info
        if value.type.WhichOneof("value") != "tensor_type" or value.type.tensor_type.elem_type
        if value.HasField("type") and not is_supported(value)
    }
