"""The task that speaks a text, sentence by sentence."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ....backends.exporting import built_helper
from ....config.settings import Settings
from ....models.files import ModelFiles
from ....models.task_model import TaskModel
from ....models.voices import TEXT_TO_SPEECH, is_voice
from ....routes.resolve import ResolvedRoute
from ....routes.route import MIB, PHONEMISER
from ....worker.wire.speech import PHONEME_BUCKETS
from ....worker.wire.tensors import Tensors
from ...inference.accuracy import Grader
from ...inference.data import Dataset, TextLines, text_sample
from ...inference.task import Timeline
from ...outputs import OutputCheck
from ...task import Case
from ...workload import Outputs
from ..audio import Audio
from ..task import SpeechTask
from .case import VoiceCase
from .listener import ListeningGrader
from .parity import check_speech
from .voice import Voice, read_options, read_voice

_ACTIVATIONS = 410 * MIB  # For the longest sentence at 22,050 Hz and normal speed.
_PHONEMES = "ðə lˈɔːŋ ɹˈoʊd, hˈoʊm "  # noqa: RUF001
_NOTHING = {"audio": np.float32, "seconds": np.float64, "durations": np.float32, "frames": np.int32}


class TextToSpeech(SpeechTask):
    name = TEXT_TO_SPEECH
    takes, gives = "text", "audio"
    criteria = MappingProxyType({**SpeechTask.criteria, "cancellation": None})
    ignored_settings = SpeechTask.ignored_settings - {"recogniser"} | {"reference"}
    priority = -2  # A voice's file can lie beside another model's config.json.
    processor = "tasks.piper.phonemiser:Phonemiser"
    program = "tasks.piper.program:Speak"
    config_files = ()
    built_in_data = Path(__file__).with_name("samples.txt")
    accuracy_metrics = ("wer",)
    benchmark_metrics = MappingProxyType(
        {"first_audio_s": ("s", "lower"), "rtf": ("ratio", "lower"), "stalls": ("count", "lower")}
    )

    def recognises(self, route: ResolvedRoute) -> bool:
        return is_voice(route.settings)

    def recognises_config(self, config: Mapping[str, Any]) -> bool:
        return False  # A voice has no config.json.

    def case(self, route: ResolvedRoute) -> Case:
        return VoiceCase(self, route)

    def read_model(self, settings: Settings) -> Voice:
        return read_voice(settings)

    def options(self, files: ModelFiles, source: ModelFiles | None) -> dict[str, Any]:
        return read_options(files)

    def activation_bytes(self, model: TaskModel) -> int:
        assert isinstance(model, Voice)
        return int(_ACTIVATIONS * max(1, model.piper.inference.get("length_scale", 1)))

    def sessions_per_graph(self, model: TaskModel) -> int:
        return len(PHONEME_BUCKETS)

    def processor_bytes(self, model: TaskModel) -> int:
        return PHONEMISER.runtime_reserve

    async def processor_route(self, settings: Settings) -> ResolvedRoute:
        return await built_helper(PHONEMISER, settings)

    def open_data(self, path: Path, model: TaskModel) -> TextLines:
        return TextLines(path)

    def to_sample(self, value: Any) -> Tensors:
        return text_sample(value)

    def largest_samples(self, model: TaskModel) -> list[Tensors]:
        """Return a sentence that fills each bucket. Piper reads [[...]] as phonemes."""
        lengths = ((ids - 3) // 2 for ids in PHONEME_BUCKETS)  # Each phoneme has a padding id.
        return [text_sample(f"[[{(_PHONEMES * it)[:it]}]]") for it in lengths]

    def join(self, pieces: list[Tensors]) -> Tensors:
        return super().join(pieces) or {name: np.zeros(0, it) for name, it in _NOTHING.items()}

    def present(self, answer: Tensors, model: TaskModel) -> Audio:
        assert isinstance(model, Voice)
        return Audio(answer["audio"], model.piper.audio.sample_rate)

    def comparable(self, answer: Tensors) -> Outputs:
        return {name: answer[name] for name in ("audio", "durations")}

    def check_answer(self, answer: Tensors, expected: Tensors, min_db: float) -> list[OutputCheck]:
        return check_speech(answer, expected, min_db)

    def grader(self, model: TaskModel, data: Dataset) -> Grader:
        assert isinstance(model, Voice)
        return ListeningGrader(model)

    def timings(self, sample: Tensors, timeline: Timeline, total_s: float) -> dict[str, float]:
        """Play the audio as it arrives. A stall is a sentence that comes after the last ran out."""
        if not timeline:
            return {}
        lengths = [float(piece["seconds"].sum()) for _, piece in timeline]
        stalls, plays_until = 0, timeline[0][0]
        for (arrival, _), seconds in zip(timeline, lengths, strict=True):
            stalls += arrival > plays_until
            plays_until = max(plays_until, arrival) + seconds
        return {"first_audio_s": timeline[0][0], "rtf": total_s / sum(lengths), "stalls": stalls}
