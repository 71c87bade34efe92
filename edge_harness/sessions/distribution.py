"""A model's next-token distribution at one position, whole or only its most likely tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

TOP_TOKENS = 64
"""How many tokens to ask of a backend that does not give the whole distribution."""

# Backends round their probabilities, so smaller values than these mean nothing.
_LEAST_LOG_PROBABILITY = -100.0
_LEAST_REST = 1e-5


@dataclass(frozen=True)
class Distribution:
    scores: npt.NDArray[Any]
    """The logits of the whole vocabulary or, with `ids`, the log-probabilities of those tokens."""
    ids: npt.NDArray[np.int64] | None = None

    @classmethod
    def of_top(cls, log_probabilities: Mapping[int, float]) -> Self:
        """Return the distribution from the log-probabilities of some tokens, by token id."""
        values, ids = list(log_probabilities.values()), list(log_probabilities)
        return cls(np.array(values, np.float64), np.array(ids, np.int64))

    @property
    def top_token(self) -> int:
        best = int(self.scores.argmax())
        return best if self.ids is None else int(self.ids[best])

    def fits(self, vocabulary: int) -> bool:
        """Return whether this can be a distribution over a vocabulary of that size."""
        if self.ids is None:
            return len(self.scores) >= vocabulary  # A runtime may pad its logits.
        return len(self.ids) > 0 and self.ids.min() >= 0 and self.ids.max() < vocabulary

    def divergence_from(self, reference: "Distribution") -> float:
        """Return KL(reference || self) in nats. `reference` must have the whole vocabulary.

        With only the top tokens, all others count as one token, which gives a lower bound.
        """
        expected = _log_softmax(reference.scores)
        if self.ids is None:
            own = _log_softmax(self.scores[: len(expected)])
        else:
            expected, own = _with_rest(expected[self.ids]), _with_rest(self.scores)
        p, q = np.exp(expected), np.exp(own)
        # The last two terms sum to zero. They cancel the rounding of a backend's softmax.
        return float(np.maximum(np.sum(p * (expected - own) - p + q), 0))


def _log_softmax(logits: npt.NDArray[Any]) -> npt.NDArray[np.float64]:
    with np.errstate(invalid="ignore"):  # An infinite logit gives NaN, which the caller reports.
        shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(np.maximum(shifted - np.log(np.exp(shifted).sum()), _LEAST_LOG_PROBABILITY))


def _with_rest(top: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    top = np.clip(top, _LEAST_LOG_PROBABILITY, 0)
    return np.append(top, np.log(np.maximum(1 - np.exp(top).sum(), _LEAST_REST)))
