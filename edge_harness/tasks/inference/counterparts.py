"""Match a user's own quantised graph to a float32 graph that was exported with other names."""

from pathlib import Path

import onnx

from ...models.graphs.graph_file import GraphFile
from ...models.graphs.inputs import fed_inputs
from ...models.graphs.outline import read_outline
from ...worker.wire.tensors import Tensors
from ..outputs.check import is_discrete

_KEEPS_VALUES = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity")


def counterparts(float_path: Path, path: Path, outputs: Tensors) -> dict[str, str]:
    """Map the name of each output of the float graph to the matching name in `outputs`."""
    theirs, ours = read_outline(float_path).graph, read_outline(path).graph
    names = {it.name: it.name for it in theirs.output if it.name in outputs}
    for value in () if names else theirs.output:
        kind = value.type.tensor_type
        for name, array in outputs.items():
            fits = not kind.HasField("shape") or array.ndim == len(kind.shape.dim)
            if fits and not is_discrete(array) and name not in names.values():
                names[value.name] = name
                break
    return {a: b for a, b in names.items() if _is_softmax(theirs, a) == _is_softmax(ours, b)}


def with_names(path: Path, graph: GraphFile, outputs: dict[str, str], folder: Path) -> Path:
    """Return the float graph, or a copy with these outputs' names and the graph's inputs' names."""
    inputs = [it.name for it in fed_inputs(read_outline(path))]
    renamed = {old: new for old, new in outputs.items() if old != new}
    if graph.inputs.keys().isdisjoint(inputs):
        renamed |= zip(inputs, graph.inputs, strict=False)
    if not renamed:
        return path
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output):
        value.name = renamed.get(value.name, value.name)
    for edges in (it for node in model.graph.node for it in (node.input, node.output)):
        edges[:] = [renamed.get(edge, edge) for edge in edges]
    onnx.save(model, copy := folder / path.name)
    return copy


def _is_softmax(graph: onnx.GraphProto, output: str) -> bool:
    for node in reversed(graph.node):
        if output in node.output:
            if node.op_type not in _KEEPS_VALUES:
                return "Softmax" in node.op_type
            output = node.input[0]
    return False
