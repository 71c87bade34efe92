"""A graph, reworded so that a runtime can say where each of its nodes ran. No value changes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx.inliner

from .onnx_file import nodes_within, read_graph, weights_within


def read_stand_in(path: Path, shapes: Mapping[str, Sequence[int]]) -> tuple[onnx.ModelProto, bool]:
    """The graph for inputs of these shapes, and whether it differs from the file."""
    model = read_graph(path)
    if has_functions := bool(model.functions):  # A runtime reports the nodes inside them.
        model = onnx.inliner.inline_local_functions(model)
    return model, any([has_functions, _name_nodes(model), _fix_unnamed_dimensions(model, shapes)])


def follow_data_links(model: onnx.ModelProto, folder: Path) -> Path:
    """The folder that really holds the external data. ONNX Runtime follows no link out of it."""
    places = (tensor.external_data for tensor in weights_within(model.graph))
    entries = [entry for place in places for entry in place if entry.key == "location"]
    files = {entry.value: folder / entry.value for entry in entries}
    homes = {file.resolve().parent for file in files.values()}
    if len(homes) != 1 or not all(it.parent == folder and it.is_symlink() for it in files.values()):
        return folder
    for entry in entries:
        entry.value = files[entry.value].resolve().name
    return homes.pop()


def _name_nodes(model: onnx.ModelProto) -> bool:
    """A runtime reports nodes by name, so each needs its own."""
    seen: set[str] = set()
    renamed = False
    for index, node in enumerate(nodes_within(model.graph)):
        while not node.name or node.name in seen:
            node.name, renamed = f"{node.name or node.op_type}#{index}", True
        seen.add(node.name)
    return renamed


def _fix_unnamed_dimensions(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> bool:
    """A session's options can fix a free dimension only by its name."""
    fixed = False
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        for dim, size in zip(dims, shapes.get(value.name, ()), strict=False):
            if not dim.dim_param and dim.dim_value != size:
                dim.dim_value, fixed = size, True
    return fixed
