"""Find the files of a model that answers samples: a checkpoint, or the user's own ONNX graphs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..config.settings import Settings
from ..errors import BadInput, Refused
from .files import Folder, ModelFiles, unreadable
from .graphs.formats import graph_format
from .graphs.onnx_file import data_files
from .graphs.outline import read_outline
from .task_config import config_folders, is_graph_file

_DTYPE_OF_FORMAT = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_STORED_BITS = {"F64": 64, "F16": 16, "BF16": 16}


@dataclass(frozen=True)
class TaskModel:
    files: ModelFiles
    """The folder or repository that has the weights."""
    graphs: Mapping[str, str]
    """The ONNX file in `files` for each graph. Empty for a checkpoint."""
    configs: ModelFiles
    """The folder or repository that has the pre-processing."""
    source: ModelFiles | None
    """The checkpoint that is the reference, if one is known."""
    reference_graphs: Mapping[str, Path] = field(default_factory=dict)
    """The ONNX file that --reference names, which then is the reference instead."""
    reference_configs: ModelFiles | None = None
    """The folder with that file's own pre-processing, if it has one."""

    @property
    def fallback_configs(self) -> ModelFiles | None:
        """The folder or repository that supplies the configs that the model lacks."""
        return self.reference_configs or self.source

    def as_its_reference(self) -> Self:
        """Return the model with the pre-processing of `reference_graphs` before its own."""
        if not self.reference_configs:
            return self
        return replace(self, configs=self.reference_configs, reference_configs=self.configs)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's config.json, over that of its source."""
        own = self.configs.optional_json("config.json")
        fallback = self.fallback_configs
        return (fallback.optional_json("config.json") if fallback else {}) | own

    def size(self, *keys: str, default: int) -> int:
        """Return the first of these keys that is a positive whole number in the config."""
        sizes = (self.config.get(key) for key in keys)
        return next((it for it in sizes if isinstance(it, int) and it > 0), default)

    @cached_property
    def graph_paths(self) -> dict[str, Path]:
        """The local ONNX files. Those of a repository are downloaded, with their external data."""
        for file in self.graphs.values():
            for data in filter(self.files.has, (f"{file}_data", f"{file}.data")):
                self.files.path(data)
        return {name: self.files.path(file) for name, file in self.graphs.items()}

    def paths_to_load(self) -> dict[str, Path]:
        """Return the ONNX files that the runtime gets. A subclass can give adapted copies."""
        return self.graph_paths

    def float_paths(self) -> dict[str, Path]:
        """Return the float32 files of quantised graphs, or nothing to export the source instead."""
        return {}

    @cached_property
    def graph_dtype(self) -> str:
        """The precision of the ONNX files. If they differ, that of the first not in float32."""
        formats = (graph_format(read_outline(path)) for path in self.graph_paths.values())
        lowest = next((it for it in formats if it != "fp32"), "fp32")
        return _DTYPE_OF_FORMAT.get(lowest, lowest)

    @cached_property
    def weight_bytes(self) -> int:
        """The size of the ONNX files, or of the checkpoint's weights in float32."""
        if not self.graphs:
            return float32_bytes(self.files)
        paths = self.graph_paths.values()
        files = {it for path in paths for it in (path, *data_files(path, read_outline(path)))}
        return sum(file.stat().st_size for file in files)


def float32_bytes(checkpoint: ModelFiles) -> int:
    shards = map(checkpoint.bytes_by_type, checkpoint.weight_files())
    return sum(size * 32 // _STORED_BITS.get(key, 32) for it in shards for key, size in it.items())


def dtype_format(dtype: str) -> str:
    """Return the name that a graph's format has for this dtype, such as fp16 for float16."""
    return next((name for name, it in _DTYPE_OF_FORMAT.items() if it == dtype), dtype)


def read_task_model(
    settings: Settings, graph_files: Mapping[str, Sequence[str]], config_files: Sequence[str]
) -> TaskModel:
    path = Path(os.path.expanduser(settings.model))
    near: list[ModelFiles]
    if path.suffix.lower() == ".onnx":
        if not os.path.isfile(path):
            raise unreadable(f"There is no file {path}.", "Check the path in --model.")
        if len(graph_files) > 1:
            raise unreadable("This task's model has several graphs.", "Give their folder instead.")
        near = [Folder(folder) for folder in config_folders(path)]
        graphs = dict.fromkeys(graph_files, path.name)
    else:
        near = [open_model_files(settings.model)]
        graphs = {} if _is_checkpoint(near[0]) else _find_graphs(near[0], graph_files)
    reference, floats, beside_floats = None, {}, None
    if settings.reference and is_graph_file(settings.reference) and len(graphs) == 1:
        floats = dict.fromkeys(graphs, file := _reference_graph(settings.reference))
        beside_floats = _first_with(config_files[0], map(Folder, config_folders(file)))
    elif settings.reference:
        reference = _open_reference(settings.reference)
    configs = _first_with(config_files[0], (*near, reference, beside_floats))
    if configs is None:
        message = f"{settings.model} has no {config_files[0]}, so its pre-processing is unknown."
        raise unreadable(
            message, "Put that file beside the model, or give its source as --reference."
        )
    source = reference or next(filter(_is_checkpoint, near), None)
    return TaskModel(near[0], graphs, configs, source, floats, beside_floats)


def open_model_files(name: str) -> ModelFiles:
    if os.path.isdir(path := Path(os.path.expanduser(name))):
        return Folder(path)
    from .hub import open_listed_repo  # A slow import, which local models do not need.

    return open_listed_repo(name)


def _first_with(file: str, folders: Iterable[ModelFiles | None]) -> ModelFiles | None:
    return next((it for it in folders if it and it.has(file)), None)


def _reference_graph(name: str) -> Path:
    if not os.path.isfile(path := Path(os.path.expanduser(name))) or path.suffix.lower() != ".onnx":
        raise BadInput(f"--reference {name} is no ONNX file. Give one, or the source checkpoint.")
    return path


def _open_reference(name: str) -> ModelFiles:
    try:
        if not is_graph_file(name) and _is_checkpoint(files := open_model_files(name)):
            return files
    except Refused as refused:
        raise BadInput(f"--reference: {refused.refusals[0].message}") from None
    raise BadInput(f"--reference {name} has no model.safetensors. Give the source checkpoint.")


def _is_checkpoint(files: ModelFiles) -> bool:
    return "safetensors" in (files.weight_index() or "") and files.has("config.json")


def _find_graphs(files: ModelFiles, graph_files: Mapping[str, Sequence[str]]) -> dict[str, str]:
    graphs = {}
    for graph, names in graph_files.items():
        options = [f"{folder}{name}" for folder in ("", "onnx/") for name in names]
        if not (found := next(filter(files.has, options), None)):
            raise unreadable(
                f"{files.name} has no model.safetensors and no {names[0]}.",
                "Give a safetensors checkpoint, or the path of the ONNX file, as --model.",
            )
        graphs[graph] = found
    return graphs
