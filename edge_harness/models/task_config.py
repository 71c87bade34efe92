"""Find the config.json that shows a model's task. Nothing heavy is imported for that."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.settings import Settings
from ..errors import Refused
from .files import Folder


def config_to_infer_from(settings: Settings) -> dict[str, Any]:
    """Return the config.json that shows the model's task, or nothing if there is none.

    An ONNX file with options for a bare graph stays a bare graph.
    """
    path, reference = Path(os.path.expanduser(settings.model)), settings.reference
    with suppress(Refused):
        if path.suffix.lower() != ".onnx":
            return _config_of(settings.model) or (_config_of(reference) if reference else {})
        if settings.data or not (settings.inputs or settings.dim or is_graph_file(reference)):
            beside = next(filter(None, map(_config_of, map(str, config_folders(path)))), {})
            return beside or (_config_of(reference) if reference else {})
    return {}


def is_graph_file(name: str | None) -> bool:
    return str(name).lower().endswith((".onnx", ".pt2", ".pt"))


def config_folders(graph: Path) -> list[Path]:
    """Return the folders that can hold a graph's configs. The hub keeps graphs in onnx/."""
    folder = graph.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


def _config_of(name: str) -> dict[str, Any]:
    if os.path.lexists(path := Path(os.path.expanduser(name))):
        return Folder(path).optional_json("config.json")
    from .hub import read_config

    return read_config(name)
