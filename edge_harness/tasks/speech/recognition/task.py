"""The task that transcribes audio."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ....config.settings import Settings
from ....errors import Refused
from ....models.files import ModelFiles
from ....models.task_model import TaskModel
from ....routes.resolve import ResolvedRoute
from ....worker.wire.tensors import Tensors
from ...inference.accuracy import Grader
from ...inference.data import Dataset
from ...inference.task import Timeline
from ...outputs import OutputCheck
from ...workload import Outputs
from ..audio import Recordings, audio_sample
from ..task import SpeechTask
from . import memory
from .model import CONFIG_FILES, WhisperModel, read_options, read_whisper
from .transcripts import TranscriptGrader, check_transcript, text_of


class SpeechRecognition(SpeechTask):
    name = "automatic-speech-recognition"
    takes, gives = "audio", "text"
    processor = "tasks.whisper.processor:WhisperProcessor"
    program = "tasks.whisper.program:Transcribe"
    torch_parts = "tasks.whisper.parts:split"
    source_model = "tasks.whisper.source:WhisperSource"
    finishes = True
    graph_files = MappingProxyType({"encoder": ("encoder.onnx",), "decoder": ("decoder.onnx",)})
    config_files = CONFIG_FILES
    built_in_data = Path(__file__).with_name("samples")
    accuracy_metrics = ("wer", "wer_vs_reference")
    benchmark_metrics = MappingProxyType({"latency_s": ("s", "lower"), "rtf": ("ratio", "lower")})

    def recognises_config(self, config: Mapping[str, Any]) -> bool:
        """Recognise the other speech models too, so that they are refused for the right reason."""
        names = ("WhisperForConditionalGeneration", "ForCTC", "ForSpeechToText")
        return any(name in str(config.get("architectures")) for name in names)

    def read_model(self, settings: Settings) -> WhisperModel:
        return read_whisper(settings)

    def options(self, files: ModelFiles, source: ModelFiles | None) -> dict[str, Any]:
        return read_options(files, source)

    def check_route(self, route: ResolvedRoute, model: TaskModel) -> None:
        super().check_route(route, model)
        if route.needs_static_shapes and isinstance(model, WhisperModel) and model.is_from_optimum:
            message = (
                "it needs static shapes, and the KV cache of this decoder grows at each token."
            )
            remedy = "Give the checkpoint as --model. The harness exports it with a padded cache."
            raise Refused(route.refusing("weight_format_unsupported", message, remedy))

    def activation_bytes(self, model: TaskModel) -> int:
        return memory.activation_bytes(model)

    def processor_bytes(self, model: TaskModel) -> int:
        return memory.processor_bytes(model)

    def open_data(self, path: Path, model: TaskModel) -> Recordings:
        return Recordings(path)

    def to_sample(self, value: Any) -> Tensors:
        return audio_sample(value)

    def present(self, answer: Tensors, model: TaskModel) -> str:
        return text_of(answer)

    def comparable(self, answer: Tensors) -> Outputs:
        return {"transcript": text_of(answer)}

    def check_answer(self, answer: Tensors, expected: Tensors, min_db: float) -> list[OutputCheck]:
        return check_transcript(answer, expected, min_db)

    def grader(self, model: TaskModel, data: Dataset) -> Grader:
        return TranscriptGrader(data.is_labelled)

    def timings(self, sample: Tensors, timeline: Timeline, total_s: float) -> dict[str, float]:
        return {"latency_s": total_s, "rtf": total_s * int(sample["rate"]) / len(sample["audio"])}
