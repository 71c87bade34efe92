"""Score a voice by what a speech recogniser hears."""

from dataclasses import replace

import numpy as np

from ....errors import BadInput, Refused
from ....worker.inference.parts import array_to_text, text_to_array
from ....worker.wire.tensors import Array, Tensors
from ...inference.accuracy import Better, Grade, Grader
from ...inference.data import Sample
from ...inference.loader import SourceSession, open_source_model
from ..recognition.task import SpeechRecognition
from ..recognition.transcripts import text_of
from ..wer import WordErrorRate
from .voice import Voice


class ListeningGrader(Grader):
    score_name, min_accuracy = "1 - WER", 0.99

    def __init__(self, voice: Voice) -> None:
        name = voice.settings.recogniser
        self._settings = replace(voice.settings, model=name, reference=None, data=None)
        self._task, self._rate = SpeechRecognition(), WordErrorRate()
        self._session: SourceSession | None = None
        try:
            self._recogniser = self._task.read_model(self._settings)
            languages = self._task.options(self._recogniser.configs, None)["lang_to_id"]
        except Refused as refused:
            problem = refused.refusals[0].message
            raise BadInput(f"--recogniser: {problem} Give a Whisper checkpoint.") from None
        if not self._recogniser.source:
            raise BadInput(f"--recogniser {name} has no model.safetensors. Give a checkpoint.")
        self._voice = {"rate": np.array(voice.piper.audio.sample_rate)}
        if (language := f"<|{voice.piper.espeak.voice.partition('-')[0]}|>") in languages:
            self._voice["language"] = text_to_array(language)

    async def grade(self, sample: Sample, answer: Tensors, expected: Tensors) -> Grade:
        heard = await self._listen(answer["audio"])
        is_same = np.array_equal(answer["audio"], expected["audio"])
        theirs = heard if is_same else await self._listen(expected["audio"])
        return self._rate.grade(array_to_text(sample.read()["text"]), heard, theirs)

    def metrics(self) -> dict[str, tuple[float, Better]]:
        return {"wer": (self._rate.value, "lower")}

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _listen(self, audio: Array) -> str:
        if not (audio.size and np.isfinite(audio).all()):
            return ""
        if not self._session:
            self._session = await open_source_model(self._task, self._recogniser, self._settings)
        return text_of(self._session.answer({"audio": audio, **self._voice}))
