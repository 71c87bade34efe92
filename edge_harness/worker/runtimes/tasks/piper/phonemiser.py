"""Piper's own phonemiser. It is under the GPL, so it has its own environment and process."""

from collections.abc import Iterator

import numpy as np
from piper import PiperConfig, PiperVoice

from ....inference.parts import Options, Processor, array_to_text
from ....wire.speech import PHONEME_BUCKETS
from ....wire.tensors import Tensors

_PAUSES = (",;:", " ")


class Phonemiser(Processor):
    def __init__(self, folder: str, options: Options) -> None:
        super().__init__(folder, options)
        # The voice's graph runs in another worker, on the route's device.
        self._voice = PiperVoice(session=None, config=PiperConfig.from_dict(options))

    def prepare(self, sample: Tensors) -> Iterator[Tensors]:
        text = array_to_text(sample["text"]).replace("\0", " ")  # eSpeak takes a C string.
        for sentence in filter(None, self._voice.phonemize(text)):
            for ids in self._in_parts(sentence):
                yield {"ids": np.array(ids, np.int64)}

    def _in_parts(self, phonemes: list[str]) -> Iterator[list[int]]:
        """Yield a sentence's ids. Split it at a pause near its middle if it is too long."""
        ids, count = self._voice.phonemes_to_ids(phonemes), len(phonemes)
        if len(ids) <= PHONEME_BUCKETS[-1] or count == 1:
            yield ids
            return
        middle = sorted(range(count // 4, 3 * count // 4), key=lambda at: abs(at - count // 2))
        pauses = (at + 1 for marks in _PAUSES for at in middle if phonemes[at] in marks)
        cut = next(pauses, count // 2)
        yield from self._in_parts(phonemes[:cut])
        yield from self._in_parts(phonemes[cut:])
