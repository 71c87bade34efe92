"""Divide a graph into layers: the nodes between tensors that have a partner in the reference."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from ....models.graphs.cutting import Cone, Cuttable
from ....models.graphs.quantised.operators import as_qdq
from ....models.graphs.work import may_be_heavy
from .matching import ROUNDING_OPS, rounding_chain

Types = Mapping[str, np.dtype]


@dataclass(frozen=True, eq=False)
class Layer:
    """Usually one node, with its weights and the rounding of its output."""

    node: onnx.NodeProto
    cone: Cone
    reference_cone: Cone
    tensors: tuple[str, ...]
    """The layer's output, once for each DQ node that gives it."""

    @property
    def tensor(self) -> str:
        return self.tensors[0]

    @property
    def partner(self) -> str:
        return self.reference_cone.outputs[0]


class Layers:
    def __init__(
        self,
        graph: Cuttable,
        reference: Cuttable,
        pairs: Mapping[str, str],
        types: Types,
        reference_types: Types,
    ) -> None:
        self.graph, self.reference = graph, reference
        self.types, self.reference_types = types, reference_types
        self.pairs = {**{name: name for name in graph.fed}, **pairs}
        self._partners = set(self.pairs.values())
        copies: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, partner in pairs.items():
            chain = rounding_chain(graph, name)
            copies[partner, chain[min(1, len(chain) - 1)]].append(name)
        self.all = [self._layer(tensors) for tensors in copies.values()]
        self._readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in self.all:
            for name in layer.cone.inputs:
                self._readers[name].append(layer)
        self.makers = {name: layer for layer in self.all for name in layer.tensors}

    def readers(self, layer: Layer) -> list[Layer]:
        return list(dict.fromkeys(it for name in layer.tensors for it in self._readers[name]))

    def merged(self, layer: Layer, dropped: Iterable[Layer]) -> Layer:
        """Return the layer extended backwards through the `dropped` layers."""
        return self._layer(list(layer.tensors), {name for it in dropped for name in it.tensors})

    def reference_names(self, layer: Layer) -> list[str]:
        return [node.name for node in computing(self.reference, layer.reference_cone)]

    def _layer(self, tensors: list[str], dropped: Iterable[str] = ()) -> Layer:
        graph, partner, skipped = self.graph, self.pairs[tensors[0]], set(dropped)
        cone = graph.cone(tensors[:1], lambda it: it in self.pairs and it not in skipped)
        given = {self.pairs[name] for name in cone.inputs}
        others = self._partners - {self.pairs[it] for it in skipped} if skipped else self._partners
        # A layer that only rounds has its own partner as its input.
        theirs = Cone((), (partner,), (partner,))
        if partner not in given:
            theirs = self.reference.cone([partner], others.__contains__)
        return Layer(
            _main_node(graph, cone, computing(self.reference, theirs)), cone, theirs, tuple(tensors)
        )


def computing(graph: Cuttable, cone: Cone) -> list[onnx.NodeProto]:
    """Return the cone's nodes, without those that prepare weights or shapes, or that round."""
    nodes = (graph.nodes[number] for number in cone.nodes)
    return [
        node
        for node in nodes
        if node.op_type not in ROUNDING_OPS and not graph.constants.issuperset(node.output)
    ]


def _main_node(graph: Cuttable, cone: Cone, theirs: list[onnx.NodeProto]) -> onnx.NodeProto:
    """Return the node to name the layer after: one that the reference lacks, or the heaviest."""
    nodes = computing(graph, cone) or [graph.nodes[cone.nodes[0]]]
    extra = nodes[: max(0, len(nodes) - len(theirs))]
    if extra and [it.op_type for it in nodes[len(extra) :]] == [it.op_type for it in theirs]:
        nodes = extra
    return next((node for node in reversed(nodes) if may_be_heavy(node.op_type)), nodes[-1])


def in_qdq_form(graph: Cuttable) -> Cuttable:
    """Return the graph with each integer operator as DQ nodes, a float node and a Q node."""
    replacements = [as_qdq(node) for node in graph.nodes]
    if all(len(nodes) == 1 for nodes in replacements):
        return graph
    for original, nodes in zip(graph.nodes, replacements, strict=True):
        main = next((it for it in reversed(nodes) if it.op_type not in ROUNDING_OPS), nodes[0])
        for number, node in enumerate(nodes):
            node.name = original.name if node is main else f"{original.name}#{number}"
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    del model.graph.node[:]
    model.graph.node.extend(node for nodes in replacements for node in nodes)
    return Cuttable(model, graph.folder, graph.fed)
