"""Check an output's top-1 results and indices. Rounding may change them only at a near tie."""

from dataclasses import dataclass

import numpy as np

from ...worker.wire.tensors import Array
from .parts import size_limits


@dataclass(frozen=True)
class Ranking:
    """The reference's scores that an output of indices was chosen from, along `axis`."""

    scores: Array
    axis: int


def changed_top_choice(seen: Array, expected: Array, least_db: float) -> str | None:
    """Describe the first row whose clear winner in the reference is no longer the largest value."""
    seen, expected = (np.atleast_1d(np.squeeze(it)) for it in (seen, expected))
    seen, expected = (it.reshape(-1, it.shape[-1]) for it in (seen, expected))
    chosen, top = seen.argmax(-1), expected.max(-1)
    margin = top - np.take_along_axis(expected, chosen[:, None], -1)[:, 0]
    if not margin.any():
        return None
    masked_below = -min((it for it in size_limits(expected) if it > 1), default=np.inf)
    is_real = expected > masked_below
    lead = np.maximum(0, top - (expected * is_real).sum(-1) / np.maximum(1, is_real.sum(-1)))
    allowed = (3 * np.maximum(lead, lead.mean()) + np.abs(top) / 4) * 10 ** (-least_db / 20)
    for row in np.flatnonzero(margin > allowed)[:1]:
        return (
            f"the top choice of row {row} is {chosen[row]}, but the reference prefers "
            f"{expected[row].argmax()} by {margin[row]:.3g}"
        )
    return None


def count_wrong_indices(seen: Array, expected: Array, ranking: Ranking, least_db: float) -> int:
    """Count the indices that select another score than the reference's. Ties have no order."""
    scores, axis = ranking.scores.astype(np.float64), ranking.axis
    shape = list(scores.shape)
    shape[axis] = -1
    chosen, wanted = (it.astype(np.int64).reshape(shape) for it in (seen, expected))
    if invalid := np.count_nonzero((chosen < 0) | (chosen >= scores.shape[axis])):
        return int(invalid)
    repeated = np.count_nonzero(np.diff(np.sort(chosen, axis), axis=axis) == 0)
    got, best = (np.take_along_axis(scores, it, axis) for it in (chosen, wanted))
    with np.errstate(invalid="ignore"):  # Masked scores may be infinite.
        lead = np.abs(best - np.median(scores, axis, keepdims=True))
        allowed = np.minimum(lead, np.abs(best)) * 10 ** (-least_db / 20)
        is_tie = (got == best) | (
            np.abs(got - best) <= allowed * (ranking.scores.dtype.kind == "f")
        )
    return int(repeated + np.count_nonzero(~is_tie))
