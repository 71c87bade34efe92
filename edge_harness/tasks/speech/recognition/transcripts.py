"""Compare a transcript with the reference's: step by step for parity, and by words for accuracy."""

from dataclasses import replace

import numpy as np

from ....worker.inference.parts import array_to_text
from ....worker.wire.tensors import Tensors
from ...inference.accuracy import Better, Grade, Grader
from ...inference.data import Sample
from ...outputs import OutputCheck, check_outputs
from ..wer import WordErrorRate


def text_of(answer: Tensors) -> str:
    return array_to_text(answer["text"]).strip()


def check_transcript(answer: Tensors, expected: Tensors, min_db: float) -> list[OutputCheck]:
    """Compare the logits up to the first different token, which only a near tie may explain."""
    steps = min(len(answer["choices"]), len(expected["choices"]))
    differing = np.flatnonzero(answer["choices"][:steps] != expected["choices"][:steps])
    compared = int(differing[0]) + 1 if differing.size else steps
    seen, wanted = ({"logits": it["logits"][:compared]} for it in (answer, expected))
    ours, theirs = text_of(answer), text_of(expected)
    transcript = OutputCheck("transcript", True)
    if differing.size:
        margin = answer["margins"][compared - 1]
        # Each of the two tokens' logits may be off by the bound.
        allowed = 2 * np.abs(wanted["logits"][-1]).max() * 10 ** (-min_db / 20)
        reason = f"token {compared} is not the reference's, and it won by {margin:.3g}"
        transcript = replace(transcript, ok=bool(margin <= allowed), reason=reason)
    elif ours != theirs:
        transcript = replace(transcript, ok=False, reason=f"it is {ours!r:.80}, not {theirs!r:.80}")
    return [*check_outputs(seen, wanted, min_db), transcript]


class TranscriptGrader(Grader):
    def __init__(self, is_labelled: bool) -> None:
        self.score_name = "1 - WER" if is_labelled else "1 - WER against the reference"
        self.min_accuracy = 0.99 if is_labelled else 0.9
        self._rates = {"wer": WordErrorRate()} if is_labelled else {}
        self._rates["wer_vs_reference"] = WordErrorRate()

    async def grade(self, sample: Sample, answer: Tensors, expected: Tensors) -> Grade:
        ours, theirs = text_of(answer), text_of(expected)
        unlabelled = self._rates["wer_vs_reference"].grade(theirs, ours, theirs)
        if sample.label is None:
            return unlabelled
        return self._rates["wer"].grade(sample.label, ours, theirs)

    def metrics(self) -> dict[str, tuple[float, Better]]:
        return {name: (rate.value, "lower") for name, rate in self._rates.items()}
