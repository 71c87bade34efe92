"""What `--model` names: a checkpoint, on the hub or in a folder, or an exported decoder."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .architecture import Architecture
from .checkpoint import Checkpoint, read_checkpoint
from .decoder import ExportedDecoder, is_exported
from .files import Folder, ModelFiles, unreadable


@dataclass(frozen=True)
class Model:
    files: ModelFiles
    weights: Checkpoint | ExportedDecoder

    @property
    def architecture(self) -> Architecture:
        return self.weights.architecture

    @property
    def is_source(self) -> bool:
        """Whether it is an unquantised checkpoint, which an export can be judged by."""
        return isinstance(self.weights, Checkpoint) and not self.weights.quantisation

    def end_of_text(self) -> list[int]:
        """The tokens that end an answer, from the first config that names any."""
        genai = self.files.optional_json("genai_config.json").get("model", {})
        others = map(self.files.optional_json, ("generation_config.json", "config.json"))
        for config in (genai, *others):
            if (ids := config.get("eos_token_id")) is not None:
                return [each for each in (ids if type(ids) is list else [ids]) if type(each) is int]
        return []

    def weight_files(self) -> list[str]:
        if isinstance(self.weights, Checkpoint):
            return self.files.weight_files()
        return [os.path.relpath(path, self.weights.folder) for path in self.weights.files]

    def digests(self) -> dict[str, str]:
        with ThreadPoolExecutor(4) as pool:
            files = self.weight_files()
            return dict(zip(files, pool.map(self.files.digest, files), strict=True))


def open_files(name: str, needs_weights: bool = True) -> ModelFiles:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return Folder(path)
    if os.path.lexists(path):
        raise unreadable(f"{name} is not a folder.", "Give the folder that holds the model.")
    from .hub import open_hub_model  # A local model should not pay for this import.

    return open_hub_model(name, needs_weights)


def read_model(name: str) -> Model:
    """Read configs and headers, but no weights. Raises Refused, naming the file at fault."""
    files = open_files(name)
    if isinstance(files, Folder) and is_exported(files):
        from .exported import read_exported  # A checkpoint should not pay for onnx.

        return Model(files, read_exported(files))
    return Model(files, read_checkpoint(files))
