"""Whisper's pre-processing and its tokenizer, from transformers."""

from typing import Any

import numpy as np
import soxr
from transformers import AutoTokenizer, WhisperFeatureExtractor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ....inference.parts import Options, Processor, text_to_array
from ....wire.speech import WhisperOptions
from ....wire.tensors import Array, Tensors
from .program import DETECT

_RANGE = 2  # The extractor raises whatever is this far below the loudest value.


class WhisperProcessor(Processor):
    def __init__(self, folder: str, options: Options) -> None:
        super().__init__(folder, options)
        self.extractor = WhisperFeatureExtractor.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._rules = WhisperOptions(**options)
        self._prompt = [self._rules.decoder_start_token_id, *_language_and_task(self._rules)]

    def resample(self, sample: Tensors) -> tuple[Array, bool]:
        """Return the audio at the model's rate, and whether it is longer than one window."""
        extractor = self.extractor
        audio = soxr.resample(sample["audio"], int(sample["rate"]), extractor.sampling_rate)
        return audio, len(audio) // extractor.hop_length > extractor.nb_max_frames

    def prepare(self, sample: Tensors) -> Tensors:
        audio, is_long = self.resample(sample)
        if is_long:  # Timestamps show where the next window has to start.
            return {"features": self._long_features(audio), "prompt": np.array(self._prompt)}
        prompt = [*self._prompt, self._rules.no_timestamps_token_id]
        return {"features": self._short_features(audio), "prompt": np.array(prompt)}

    def finish(self, output: Tensors) -> Tensors:
        words = output["tokens"][output["tokens"] < self._rules.eos_token_id]
        steps = {name: it for name, it in output.items() if name != "tokens"}
        return {"text": text_to_array(self.tokenizer.decode(words.tolist())), **steps}

    def _features(self, audio: Array, **options: Any) -> Array:
        given = self.extractor(audio, sampling_rate=self.extractor.sampling_rate, **options)
        return np.asarray(given["input_features"][0], np.float32)

    def _short_features(self, audio: Array) -> Array:
        """Extract only the start of the silence that fills the window, and repeat its features."""
        length = min(len(audio) + 2 * self.extractor.n_fft, self.extractor.n_samples)
        features = self._features(audio, max_length=length)
        return np.pad(
            features, [(0, 0), (0, self.extractor.nb_max_frames - features.shape[1])], "edge"
        )

    def _long_features(self, audio: Array) -> Array:
        """Extract the features in overlapping blocks. At once, an hour would need gigabytes."""
        hop, width = self.extractor.hop_length, self.extractor.nb_max_frames
        overlap = self.extractor.n_fft // hop
        features = np.empty((self.extractor.feature_size, len(audio) // hop), np.float32)
        for start in range(0, features.shape[1], width):
            before = min(start, overlap)
            block = audio[(start - before) * hop : (start + width + overlap) * hop]
            extracted = self._features(block, truncation=False, padding="longest")
            features[:, start : start + width] = extracted[:, before : before + width]
        np.maximum(features, features.max() - _RANGE, out=features)
        return features


def _language_and_task(rules: WhisperOptions) -> list[int]:
    """Return the tokens that the generation config puts after the start of a transcript."""
    if rules.language or rules.task:
        name = (rules.language or "").strip("<|>").lower()
        language = rules.lang_to_id[f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"] if name else DETECT
        return [language, rules.task_to_id[rules.task or "transcribe"]]
    forced = [DETECT if it is None else it for _, it in rules.forced_decoder_ids]
    forced = [it for it in forced if it != rules.no_timestamps_token_id]
    return forced or [DETECT] * bool(rules.lang_to_id)
