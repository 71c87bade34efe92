"""Whisper's greedy decoding, window by window. It makes the choices that transformers makes."""

from collections.abc import Iterator, Mapping

import numpy as np

from ....inference.parts import LoadedGraph, Options, Program
from ....wire.speech import WhisperOptions
from ....wire.tensors import Array, Tensors
from .decoders import choose_decoder

DETECT = -1
"""In a prompt, the place of a language that the model detects."""

_FRAMES_PER_TIMESTAMP = 2
_SAMPLED_LOGITS = 256


def sample_logits(logits: Array) -> Array:
    """Return the evenly spaced logits that parity compares. All of them would be slow to send."""
    return logits[:: max(1, len(logits) // _SAMPLED_LOGITS)].astype(np.float32)


class Transcribe(Program):
    """Yields each window's `tokens`, and the `choices`, `margins` and `logits` of its steps."""

    def __init__(self, graphs: Mapping[str, LoadedGraph], options: Options) -> None:
        super().__init__(graphs, options)
        self._rules = rules = WhisperOptions(**options)
        self._decoder = choose_decoder(graphs, rules.max_target_positions)
        self._time_zero = rules.no_timestamps_token_id + 1
        self._steps: list[tuple[int, float, Array]] = []

    def run(self, inputs: Tensors) -> Iterator[Tensors]:
        features, prompt = inputs["features"], inputs["prompt"].tolist()
        width, start = self._rules.max_source_positions * _FRAMES_PER_TIMESTAMP, 0
        while start < features.shape[1]:
            window = features[None, :, start : start + width]
            self._decoder.encode(np.pad(window, [(0, 0), (0, 0), (0, width - window.shape[2])]))
            self._steps = []
            tokens, frames = self._complete_segments(self._decode(prompt))
            start += frames or width
            choices, margins, logits = map(np.array, zip(*self._steps, strict=True))
            kept = np.array(tokens, np.int64)
            yield {"tokens": kept, "choices": choices, "margins": margins, "logits": logits}

    def _decode(self, prompt: list[int]) -> list[int]:
        """Return the window's tokens. A detected language stays in `prompt` for later windows."""
        rules, step = self._rules, self._decoder.step
        logits = step(prompt[0])
        for index in range(1, len(prompt)):
            if prompt[index] == DETECT:
                scores, languages = np.full_like(logits, -np.inf), [*rules.lang_to_id.values()]
                scores[languages] = logits[languages]
                prompt[index] = self._choose(logits, scores)
            logits = step(prompt[index])
        tokens: list[int] = []
        while True:
            scores, margin = logits.astype(np.float32), np.inf
            scores[rules.suppress_tokens] = -np.inf
            if not tokens:
                scores[rules.begin_suppress_tokens] = -np.inf
            if prompt[-1] != rules.no_timestamps_token_id:
                margin = self._apply_timestamp_rules(scores, tokens)
            if (token := self._choose(logits, scores, margin)) == rules.eos_token_id:
                return tokens
            tokens.append(token)
            if len(prompt) + len(tokens) >= rules.max_target_positions:
                return tokens
            logits = step(token)

    def _choose(self, logits: Array, scores: Array, margin: float = np.inf) -> int:
        """Return the best token, and note by how much it won."""
        token = int(scores.argmax())
        best, scores[token] = float(scores[token]), -np.inf
        self._steps.append((token, min(margin, best - float(scores.max())), sample_logits(logits)))
        return token

    def _apply_timestamp_rules(self, scores: Array, tokens: list[int]) -> float:
        """Allow only segments of a start time, a text and an end time, in rising order.

        Return the margin of the choice between a time and a text.
        """
        rules, zero = self._rules, self._time_zero
        text, times = scores[:zero], scores[zero:]
        text[rules.no_timestamps_token_id] = -np.inf
        if not tokens:
            text[:] = -np.inf
            if rules.max_initial_timestamp_index is not None:
                times[rules.max_initial_timestamp_index + 1 :] = -np.inf
        elif tokens[-1] < zero:  # Inside a segment.
            times[: max(tokens) - zero + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= zero:  # After a start time.
            times[:] = -np.inf
        else:  # After an end time.
            text[: rules.eos_token_id] = times[: tokens[-1] - zero] = -np.inf
        # The probability of a time is spread over many tokens, so their sum counts.
        if (lead := float(np.logaddexp.reduce(times)) - float(text.max())) > 0:
            text[:] = -np.inf
        return abs(lead)

    def _complete_segments(self, tokens: list[int]) -> tuple[list[int], int | None]:
        """Drop a segment that the window cuts off. Return the frame where the others end, if so."""
        is_time = [token >= self._time_zero for token in tokens]
        starts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not starts or is_time[-2:] == [False, True]:
            return tokens, None
        complete = tokens[: starts[-1]]
        return complete, (complete[-1] - self._time_zero) * _FRAMES_PER_TIMESTAMP
