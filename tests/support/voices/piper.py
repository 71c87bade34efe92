"""A stand-in for the phonemiser: each letter is a phoneme. integration/ runs the real one."""

import re
from types import SimpleNamespace

PiperConfig = SimpleNamespace(from_dict=dict)


class PiperVoice:
    def __init__(self, session, config):
        self._ids = config["phoneme_id_map"]

    def phonemize(self, text):
        return [list(it) for it in re.findall(r"\w[^.]*\.?", text.lower())]

    def phonemes_to_ids(self, phonemes):
        return [1, 0, *(it for name in phonemes for it in (*self._ids.get(name, [3]), 0)), 2]
