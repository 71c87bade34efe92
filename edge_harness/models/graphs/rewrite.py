"""Rewrite a graph so that a runtime can report where each node ran. Outputs do not change."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx.inliner

from .onnx_file import nodes_within, weights_within


def rewrite(
    model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]
) -> tuple[onnx.ModelProto, bool]:
    """Inline functions, name nodes and fix dimensions. Return the model and whether it changed."""
    # Inline the functions, because a runtime reports the nodes inside a function, not the call.
    if has_functions := bool(model.functions):
        model = onnx.inliner.inline_local_functions(model)
    return model, any([has_functions, _name_nodes(model), _fix_unnamed_dimensions(model, shapes)])


def follow_data_links(model: onnx.ModelProto, folder: Path) -> Path:
    """Resolve symlinks to external data in `model`, and return the folder with the real files.

    ONNX Runtime does not follow a link that leaves the data folder.
    """
    places = (tensor.external_data for tensor in weights_within(model.graph))
    entries = [entry for place in places for entry in place if entry.key == "location"]
    files = {entry.value: folder / entry.value for entry in entries}
    real_folders = {file.resolve().parent for file in files.values()}
    if len(real_folders) != 1 or not all(
        it.parent == folder and it.is_symlink() for it in files.values()
    ):
        return folder
    for entry in entries:
        entry.value = files[entry.value].resolve().name
    return real_folders.pop()


def _name_nodes(model: onnx.ModelProto) -> bool:
    """Give each node a unique name for the runtime's reports. Return whether a name changed."""
    seen: set[str] = set()
    renamed = False
    for index, node in enumerate(nodes_within(model.graph)):
        while not node.name or node.name in seen:
            node.name, renamed = f"{node.name or node.op_type}#{index}", True
        seen.add(node.name)
    return renamed


def _fix_unnamed_dimensions(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> bool:
    """Set the size of each unnamed free dimension, and return whether any changed.

    Session options can set only dimensions that have a name.
    """
    fixed = False
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        for dim, size in zip(dims, shapes.get(value.name, ()), strict=False):
            if not dim.dim_param and dim.dim_value != size:
                dim.dim_value, fixed = size, True
    return fixed
