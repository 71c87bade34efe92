"""Speak one sentence with a Piper voice."""

import numpy as np

from ....inference.parts import Program
from ....wire.speech import PHONEME_BUCKETS
from ....wire.tensors import Tensors

_DEFAULT_SCALES = {"noise_scale": 0.667, "length_scale": 1.0, "noise_w": 0.8}


class Speak(Program):
    """Returns the `audio`, its `seconds`, and each phoneme's `durations` and whole `frames`."""

    def run(self, inputs: Tensors) -> Tensors:
        (voice,), config, count = self.graphs.values(), self.options, len(inputs["ids"])
        padding = voice.padded_size("input", 1, count, PHONEME_BUCKETS) - count
        if padding < 0:
            raise ValueError(f"the sentence has {-padding} phoneme ids more than the graph takes")
        scales = config.get("inference", {})
        outputs = voice(
            {
                "input": np.pad(inputs["ids"], (0, padding))[None],
                "input_lengths": np.array([count]),
                "scales": np.array([scales.get(*it) for it in _DEFAULT_SCALES.items()]),
                "sid": np.array([config.get("default_speaker_id", 0)]),
            }
        )
        audio = next(iter(outputs.values())).astype(np.float32, copy=False).reshape(-1)
        timing = {name: outputs[name].reshape(-1)[:count] for name in ("durations", "frames")}
        seconds = np.array([len(audio) / config["audio"]["sample_rate"]])
        return {"audio": audio, "seconds": seconds, **timing}
