"""The float32 checkpoint, decoded by transformers' own `generate`."""

from typing import Any

import numpy as np
import torch
import transformers

from ....inference.parts import Options, SourceModel, array_to_text, text_to_array
from ....wire.tensors import Array, Tensors
from ...pytorch.model import load_pretrained
from .processor import WhisperProcessor
from .program import sample_logits


class WhisperSource(SourceModel):
    """The reference of a Whisper model, and the recogniser that listens to a voice."""

    def __init__(self, folder: str, options: Options) -> None:
        super().__init__(folder, options)
        self._processor = WhisperProcessor(folder, options)
        self._model = load_pretrained(transformers.WhisperForConditionalGeneration, folder)
        self._model.proj_out.register_forward_hook(self._note_logits)
        self._logits: list[Array] = []
        self._choices: list[int] = []

    def answer(self, sample: Tensors) -> Tensors:
        self._logits, self._choices = [], []
        extractor, (audio, is_long) = self._processor.extractor, self._processor.resample(sample)
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        given = extractor(
            audio, sampling_rate=extractor.sampling_rate, return_tensors="pt", **whole
        )
        spoken = {"language": array_to_text(sample["language"])} if "language" in sample else {}
        with torch.inference_mode():
            (tokens,) = self._model.generate(
                **given,
                **spoken,
                return_timestamps=is_long,
                num_beams=1,
                max_length=self._model.config.max_target_positions,
                logits_processor=transformers.LogitsProcessorList([self._note_choice]),
            )
        text = self._processor.tokenizer.decode(tokens, skip_special_tokens=True)
        steps = {"choices": np.array(self._choices), "logits": np.array(self._logits)}
        return {"text": text_to_array(text), **steps}

    def _note_logits(self, _module: Any, _inputs: Any, logits: Any) -> None:
        self._logits.append(sample_logits(logits[0, -1].numpy()))

    def _note_choice(self, tokens: Any, scores: Any) -> Any:
        if len(self._logits) > len(self._choices) + 1:  # An earlier step detected the language.
            self._choices.append(int(tokens[0, 1]))
        self._choices.append(int(scores.argmax()))
        return scores
