"""Read the model that `--model` names: a checkpoint, an exported decoder or a GGUF file."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .architecture import Architecture
from .architecture.config import text_config
from .checkpoint import Checkpoint, read_checkpoint
from .decoder import ExportedDecoder, is_exported
from .files import Folder, ModelFiles, unreadable
from .generative import require_text_generation
from .gguf.names import is_gguf
from .gguf.weights import GgufWeights

Weights = Checkpoint | ExportedDecoder | GgufWeights


@dataclass(frozen=True)
class Model:
    files: ModelFiles
    weights: Weights

    @property
    def architecture(self) -> Architecture:
        return self.weights.architecture

    @property
    def is_source(self) -> bool:
        """Whether the model is an unquantised checkpoint, and so can be an export's reference."""
        return isinstance(self.weights, Checkpoint) and not self.weights.quantisation

    def end_of_text(self) -> list[int]:
        """Return the end-of-sequence token ids from the first config file that has them."""
        if isinstance(self.weights, GgufWeights):
            return self.weights.end_of_text()
        genai = self.files.optional_json("genai_config.json").get("model", {})
        others = map(self.files.optional_json, ("generation_config.json", "config.json"))
        for config in (genai, *others):
            if (ids := config.get("eos_token_id")) is not None:
                return [each for each in (ids if type(ids) is list else [ids]) if type(each) is int]
        return []

    def rope_switch(self) -> int | None:
        """Return the longest sequence that uses LongRoPE's short factors, if the model has them."""
        if isinstance(self.weights, GgufWeights):
            return None  # llama.cpp chooses the factors once, from the context's length.
        if isinstance(self.weights, ExportedDecoder):
            return self.weights.layout.rope_switch
        config = text_config(self.files.json("config.json"))
        rope = config.get("rope_parameters") or config.get("rope_scaling")
        if not isinstance(rope, dict) or "long_factor" not in rope:
            return None
        length = (rope | config).get("original_max_position_embeddings")
        return length if type(length) is int else None

    def weight_files(self) -> list[str]:
        if not isinstance(self.weights, ExportedDecoder):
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
        raise unreadable(f"{name} is not a folder.", "Pass the folder that contains the model.")
    from .hub import open_hub_model  # A slow import, which local models do not need.

    return open_hub_model(name, needs_weights)


def read_model(name: str) -> Model:
    """Read a model's configs and headers, but no weights. Raise Refused if a file is unusable."""
    if is_gguf(name):
        from .gguf.reading import open_gguf, read_gguf  # Imports gguf, which others do not need.

        files = open_gguf(name)
        return Model(files, read_gguf(files))
    return model_in(open_files(name))


def model_in(files: ModelFiles) -> Model:
    """Read a checkpoint or an exported decoder."""
    require_text_generation(files.optional_json("config.json"), files.name)
    if isinstance(files, Folder) and is_exported(files):
        from .exported import read_exported  # Imports onnx, which checkpoints do not need.

        return Model(files, read_exported(files))
    return Model(files, read_checkpoint(files))
