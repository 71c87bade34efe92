"""The files that must travel with a model's file, such as external weights and configs."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ..errors import HarnessError
from ..models.files import Folder
from ..models.gguf.names import parts_of
from ..models.graphs.onnx_file import data_files
from ..models.graphs.outline import read_outline
from ..models.task_config import config_folders
from ..tasks.task import installed_tasks

_CONFIGS = (
    *("config.json", "generation_config.json"),
    *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
)
_WHISPER_GRAPH = re.compile(r"(.*?)(?:en|de)coder(?:_with_past)?(?:_model)?(?:_merged)?(.*)\.onnx")


def with_companions(path: Path) -> list[Path]:
    """Return the file, and each file that the harness would look for beside it.

    Some of these do not exist. The board must then not have them either.
    """
    if path.suffix.lower() != ".onnx":
        return [path.with_name(part) for part in parts_of(path.name)]
    graphs = [path, *_other_whisper_graphs(path)]
    found = [*graphs, path.with_name(f"{path.name}.json")]
    configs = {name for task in installed_tasks() for name in getattr(task, "config_files", ())}
    for folder in config_folders(path):
        found += [folder / name for name in (*_CONFIGS, *sorted(configs))]
        found.append(folder / "model.safetensors")
        with suppress(HarnessError):  # The board reports a damaged file, in the usual words.
            if os.path.isfile(folder / "config.json") and (index := Folder(folder).weight_index()):
                found += [folder / name for name in (index, *Folder(folder).weight_files())]
    for graph in graphs:
        with suppress(HarnessError):
            files = data_files(graph, read_outline(graph))
            # A graph from elsewhere must not make the harness send any file that it names.
            found += [it for it in files if it.is_relative_to(path.parent) and ".." not in it.parts]
    return found


def _other_whisper_graphs(path: Path) -> list[Path]:
    """Return the graphs of the same model, in the same precision and in float32."""
    if not (own := _WHISPER_GRAPH.fullmatch(path.name)):
        return []
    beside = ((it, _WHISPER_GRAPH.fullmatch(it.name)) for it in sorted(path.parent.glob("*.onnx")))
    return [it for it, parts in beside if parts and parts[1] == own[1] and parts[2] in ("", own[2])]
