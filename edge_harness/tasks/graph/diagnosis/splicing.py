"""Build a graph in which some layers are replaced with the reference's own nodes."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import compose, helper, version_converter

from ....models.graphs.cutting import Cuttable
from .layers import Layer, Layers
from .matching import rounding_chain


def splice(layers: Layers, kept: Collection[Layer]) -> Cuttable:
    """Return the graph with the reference's nodes for the `kept` layers.

    A tensor stays rounded unless its layer and all of its readers are kept. A quantiser that is
    told to exclude nodes does the same.
    """
    graph, chosen, model = layers.graph, set(kept), onnx.ModelProto()
    model.CopyFrom(graph.model)
    types, their_types = layers.types, layers.reference_types
    exact: dict[str, str] = {}
    """For a tensor of the graph, its value in the reference's type, without rounding."""
    counterparts = {partner: name for name, partner in reversed(layers.pairs.items())}
    nodes, replaced = [], set[str]()
    for number, layer in enumerate(it for it in layers.all if it in chosen):
        prefix, piece = f"reference{number}/", _piece(layers, layer)
        piece = compose.add_prefix(piece, prefix)
        own_inputs = {layers.pairs[name]: name for name in layer.cone.inputs}
        for partner in layer.reference_cone.inputs:
            source = own_inputs.get(partner) or counterparts[partner]
            nodes.append(_cast(exact.get(source, source), prefix + partner, their_types[partner]))
        nodes += piece.graph.node
        model.graph.initializer.extend(piece.graph.initializer)
        domains = {it.domain for it in model.opset_import}
        model.opset_import.extend(it for it in piece.opset_import if it.domain not in domains)

        targets, source = layer.tensors, rounding_chain(graph, layer.tensor)[-1]
        if chosen.issuperset(layers.readers(layer)):
            exact |= dict.fromkeys(targets, prefix + layer.partner)
        elif source in layer.cone.inputs:  # The layer is only a rounding, and that stays.
            targets = ()
        elif _is_rounded_float(graph, layer.tensor):
            targets = (source,)
        nodes += [_cast(prefix + layer.partner, it, types[layer.tensor]) for it in targets]
        replaced.update(targets)
    for node in model.graph.node:
        node.output[:] = [f"{it}#replaced" if it in replaced else it for it in node.output]
    model.graph.node.extend(nodes)
    return Cuttable(model, graph.folder, graph.fed)


def _is_rounded_float(graph: Cuttable, tensor: str) -> bool:
    chain = rounding_chain(graph, tensor)
    first = graph.maker(chain[-2]) if chain[1:] else None
    return bool(first and first.op_type == "QuantizeLinear")


def _piece(layers: Layers, layer: Layer) -> onnx.ModelProto:
    """Return the reference's nodes for the layer, in the graph's opset."""
    piece = layers.reference.cut(layer.reference_cone, {})
    types = layers.reference_types
    del piece.graph.value_info[:]
    for value in (*piece.graph.input, *piece.graph.output):
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(types[value.name])
    opset, own = (_opset(it) for it in (layers.graph.model, piece))
    return version_converter.convert_version(piece, opset) if own != opset else piece


def _opset(model: onnx.ModelProto) -> int:
    return next((it.version for it in model.opset_import if it.domain in ("", "ai.onnx")), 0)


def _cast(source: str, target: str, dtype: np.dtype) -> onnx.NodeProto:
    to = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_node("Cast", [source], [target], f"{target}#cast", to=to)
