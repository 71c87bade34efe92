"""Find a Whisper model's graphs, and read its sizes and its generation config."""

import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from ....config.settings import Settings
from ....errors import BadInput, Unverified
from ....models.files import ModelFiles, unreadable
from ....models.task_model import TaskModel, read_task_model
from ....worker.wire.speech import WhisperOptions
from ..audio import Recordings

CONFIG_FILES = (
    "preprocessor_config.json", "generation_config.json", "tokenizer.json",
    "tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json",
)  # fmt: skip

_OPTIMUM_FILE = re.compile(
    r"(.*?)(?:encoder_model|decoder_model_merged|decoder_model|decoder_with_past_model)(.*)\.onnx"
)
_OWN_FILE = re.compile(r"(.*?)(?:encoder|decoder)(.*)\.onnx")
# The graphs of each way to export Whisper, with their files' names.
_OWN = {"encoder": "encoder", "decoder": "decoder"}
_MERGED = {"encoder": "encoder_model", "decoder": "decoder_model_merged"}
_SPLIT = {**_MERGED, "decoder": "decoder_model", "cached_decoder": "decoder_with_past_model"}


@dataclass(frozen=True, kw_only=True)
class WhisperModel(TaskModel):
    data: Path | None

    @property
    def is_from_optimum(self) -> bool:
        return bool(_OPTIMUM_FILE.fullmatch(self.graphs.get("encoder", "")))

    @cached_property
    def longest_recording(self) -> tuple[int, float]:
        """The samples and the seconds of the longest recording in --data."""
        try:
            return Recordings(self.data).longest() if self.data else (0, 0)
        except BadInput:  # The case reports what is wrong with the folder.
            return 0, 0

    def float_paths(self) -> dict[str, Path]:
        """Return optimum's float32 graphs. The harness's own export has other inputs."""
        if not self.is_from_optimum:
            return {}
        graphs = {name: _without_variant(file) for name, file in self.graphs.items()}
        if graphs == self.graphs or not all(map(self.files.has, graphs.values())):
            names = " and ".join(graphs.values())
            raise Unverified(f"Put the float32 graphs beside the quantised ones, as {names}.")
        return TaskModel(self.files, graphs, self.configs, None).graph_paths


def read_whisper(settings: Settings) -> WhisperModel:
    """Read --model. One ONNX file stands for all the graphs that are named like it."""
    if (settings.reference or "").lower().endswith(".onnx"):
        raise BadInput("Whisper's --reference must be its checkpoint, and not an ONNX file.")
    encoders = {"encoder": ("encoder.onnx", "encoder_model.onnx")}
    found = read_task_model(settings, encoders, CONFIG_FILES)
    if (family := found.config.get("model_type")) != "whisper":
        message = f"{settings.model} is a {family} model. Speech recognition supports only Whisper."
        raise unreadable(message, "Give a Whisper model, or test an ONNX graph with --task graph.")
    graphs = _graphs_like(found.graphs["encoder"], found.files) if found.graphs else {}
    return WhisperModel(found.files, graphs, found.configs, found.source, data=settings.data)


def read_options(files: ModelFiles, source: ModelFiles | None) -> dict[str, Any]:
    """Return the WhisperOptions in the model's configs, or else in those of its source."""
    merged: dict[str, Any] = {}
    for name in ("config.json", "generation_config.json"):
        each = (it.optional_json(name) for it in (files, source) if it)
        merged |= {key: it for key, it in next(filter(None, each), {}).items() if it is not None}
    try:
        return asdict(msgspec.convert(merged, WhisperOptions))
    except msgspec.ValidationError as error:
        message = f"The configs of {files.name} are not usable: {error}."
        raise unreadable(message, "Copy generation_config.json from the source model.") from None


def _graphs_like(file: str, files: ModelFiles) -> dict[str, str]:
    for pattern, layouts in ((_OPTIMUM_FILE, (_MERGED, _SPLIT)), (_OWN_FILE, (_OWN,))):
        for layout in layouts if (found := pattern.fullmatch(file)) else ():
            assert found
            graphs = {name: f"{found[1]}{stem}{found[2]}.onnx" for name, stem in layout.items()}
            if all(map(files.has, graphs.values())):
                return graphs
    raise unreadable(
        f"{files.name} does not have the graphs that go with {file}.",
        "Whisper needs encoder_model.onnx, with either decoder_model_merged.onnx or both "
        "decoder_model.onnx and decoder_with_past_model.onnx. Or give its checkpoint.",
    )


def _without_variant(file: str) -> str:
    found = _OPTIMUM_FILE.fullmatch(file)
    assert found
    return f"{file[: found.start(2)]}.onnx"
