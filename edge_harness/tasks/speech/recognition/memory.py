"""Predict the memory that Whisper needs beyond its weights."""

from ....models.graphs.outline import read_outline
from ....models.task_model import TaskModel
from ....routes.route import MIB
from .model import WhisperModel

_FLOAT = 4
_RATE, _FRAMES_PER_S = 16_000, 100
_PROCESSOR = 152 * MIB


def activation_bytes(model: TaskModel) -> int:
    """Return the bytes of the encoder's attention, the KV caches and the recording's features."""
    width, layers = model.size("d_model", default=1280), model.size("decoder_layers", default=32)
    heard = model.size("max_source_positions", default=1500)
    written = model.size("max_target_positions", default=448)
    scores = model.size("encoder_attention_heads", default=20) * heard**2
    caches = 2 * layers * width * (heard + written)
    if not model.graphs:  # An export has the embedding beside the output layer, and in float.
        more = model.size("vocab_size", default=51866) * width
    else:  # Some exports also return the attention of each layer.
        outputs = read_outline(model.graph_paths["encoder"]).graph.output
        more = 3 * scores * sum("attentions" in it.name for it in outputs)
    return _FLOAT * (2 * scores + caches + more) + 2 * _feature_bytes(model)


def processor_bytes(model: TaskModel) -> int:
    """Return the bytes of transformers, and of a recording as given, resampled and as features."""
    frames, seconds = _longest_recording(model)
    return _PROCESSOR + _FLOAT * (frames + int(seconds * _RATE)) + _feature_bytes(model)


def _feature_bytes(model: TaskModel) -> int:
    frames = int(_longest_recording(model)[1] * _FRAMES_PER_S)
    return _FLOAT * model.size("num_mel_bins", default=128) * frames


def _longest_recording(model: TaskModel) -> tuple[int, float]:
    assert isinstance(model, WhisperModel)
    return model.longest_recording
