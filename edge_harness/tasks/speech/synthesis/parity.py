"""Compare a voice's audio with the reference's.

Rounding can make a phoneme one frame longer, which shifts all the audio after it. So the durations
are compared before they are rounded, and the audio only up to the first such phoneme.
"""

import numpy as np

from ....worker.wire.tensors import Tensors
from ...inference.parity import InferenceParity
from ...outputs import OutputCheck, check_outputs

_REACH = 64  # A frame changes the audio of fewer than this many frames before it.
_NOT_COMPARED = (
    "Rounding changed the length of a phoneme early in each text, so only the durations could be "
    "compared, and not the audio. Use the accuracy criterion, with --data."
)


def check_speech(answer: Tensors, expected: Tensors, min_db: float) -> list[OutputCheck]:
    compared = {"durations": slice(None), "audio": slice(None)}
    ours, theirs = answer["frames"], expected["frames"]
    if not (ours.size or theirs.size):  # The text had nothing to say.
        return []
    if ours.shape == theirs.shape and (changed := np.flatnonzero(ours != theirs)).size:
        frames = int(theirs[: changed[0]].sum()) - _REACH
        compared["audio"] = slice(frames * len(expected["audio"]) // int(theirs.sum()))
        if frames <= 0:
            del compared["audio"]
    seen, wanted = ({key: it[key][at] for key, at in compared.items()} for it in (answer, expected))
    return check_outputs(seen, wanted, min_db)


def excuse_rounding(parity: InferenceParity, answers_are_the_devices: bool) -> None:
    """Drop the comparison of the graph's whole audio if rounding changed a phoneme's length."""
    passed = {(against, check.name): check.ok for against, check in parity.outputs}
    for against in dict(parity.outputs):
        if passed.get((against, "frames")) is False:
            parity.outputs = [
                (it, check)
                for it, check in parity.outputs
                if it != against or check.name == "durations"
            ]
            has_audio = any(check.name == "audio" for _, check in parity.outputs)
            if not (has_audio and answers_are_the_devices):
                parity.unverified.append(_NOT_COMPARED)
