"""Read a Piper voice's config, and make the runs of its graph comparable."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import filelock
import msgspec
import onnx
from onnx import TensorProto, helper

from ....config.cache import CACHE_VARIABLE
from ....config.settings import Settings
from ....errors import HarnessError
from ....models.exports import CachedExport
from ....models.files import ModelFiles, unreadable
from ....models.graphs.onnx_file import read_graph
from ....models.graphs.rewrite import follow_data_links
from ....models.graphs.variants import fix_noise
from ....models.task_model import TaskModel
from ....models.voices import open_voice_files

_Positive = Annotated[int, msgspec.Meta(gt=0)]


class _AudioConfig(msgspec.Struct):
    sample_rate: _Positive


class _Espeak(msgspec.Struct):
    voice: str


class VoiceConfig(msgspec.Struct):
    """The part of NAME.onnx.json that the harness and the phonemiser rely on."""

    audio: _AudioConfig
    espeak: _Espeak
    num_symbols: _Positive
    num_speakers: int
    phoneme_id_map: dict[str, list[int]]
    phoneme_type: str = "espeak"
    inference: dict[str, float] = {}


@dataclass(frozen=True, kw_only=True)
class Voice(TaskModel):
    piper: VoiceConfig
    settings: Settings

    def paths_to_load(self) -> dict[str, Path]:
        """Return a cached copy of the graph that has fixed noise, and outputs its durations."""
        source = self.graph_paths["voice"]
        cached = CachedExport.of(self.files, "fixed-noise", "voice")
        try:
            with filelock.FileLock(cached.lock):
                if not cached.is_complete():
                    _write_comparable(source, cached)
        except OSError as error:
            raise HarnessError(
                f"Cannot write a copy of the voice to {cached.folder.parent} ({error.strerror}). "
                f"Free some disk space there, or set {CACHE_VARIABLE} to another folder."
            ) from None
        return {"voice": cached.folder / "voice.onnx"}


def read_voice(settings: Settings) -> Voice:
    files = open_voice_files(settings.model)
    options = read_options(files)
    try:
        config = msgspec.convert(options, VoiceConfig)
    except msgspec.ValidationError as error:
        raise unreadable(
            f"The config of {settings.model} is not a Piper voice's: {error}."
        ) from None
    if config.phoneme_type not in ("espeak", "text"):
        message = f"{settings.model} has {config.phoneme_type} phonemes, which are not supported."
        raise unreadable(message, "Choose a voice whose phoneme_type is espeak or text.")
    return Voice(
        files, {"voice": files.weight_files()[0]}, files, None, piper=config, settings=settings
    )


def read_options(files: ModelFiles) -> dict[str, Any]:
    return files.json(files.weight_files()[1])


def _write_comparable(source: Path, cached: CachedExport) -> None:
    model = read_graph(source)
    onnx.load_external_data_for_model(model, str(follow_data_links(model, source.parent)))
    # A voice predicts each phoneme's duration, and rounds it up to whole frames of audio.
    roundings = [node for node in model.graph.node if node.op_type == "Ceil"]
    if len(roundings) != 1:
        message = f"{source} is not a Piper voice: it has {len(roundings)} Ceil nodes, and not one."
        raise unreadable(message, "Give the file that Piper exported, or pass --task graph.")
    for name, value, kind in (
        ("durations", roundings[0].input[0], TensorProto.FLOAT),
        ("frames", roundings[0].output[0], TensorProto.INT32),
    ):
        model.graph.node.append(helper.make_node("Cast", [value], [name], name, to=kind))
        model.graph.output.append(helper.make_tensor_value_info(name, kind, [None, 1, None]))
    fix_noise(model)
    shutil.rmtree(cached.folder, ignore_errors=True)
    cached.staging.mkdir(exist_ok=True)
    onnx.save(model, cached.staging / "voice.onnx")
    cached.publish({"onnx": onnx.__version__})
