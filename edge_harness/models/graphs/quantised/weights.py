"""Find the float weights that a graph's quantised weights were rounded from."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ....worker.wire.tensors import Array

_SAMPLE = 64
_MAX_CLIPPED = 0.01  # Some quantisers clip the largest weights, to get a finer step.


class FloatWeights:
    """The reference graph's float weights, searched by value because quantisers rename tensors."""

    def __init__(self, tensors: Iterable[Array]) -> None:
        self.unmatched: list[str] = []
        """The names of the quantised weights that no float weight matches within one step."""
        self._by_size: dict[int, list[Array]] = defaultdict(list)
        for tensor in tensors:
            if tensor.dtype.kind == "f":
                self._by_size[tensor.size] += [tensor, tensor.T] if tensor.ndim == 2 else [tensor]

    def restore(self, name: str, values: Array, step: Array, dither: bool) -> Array:
        """Return the float weights that round to `values`, or `values` if none match.

        With `dither`, weights without a match get one more rounding error, to measure its effect.
        """
        step = np.broadcast_to(np.abs(step), values.shape)
        if (found := self._nearest(values, step)) is not None:
            return found
        self.unmatched.append(name)
        if not dither:
            return values
        noise = np.random.default_rng(len(self.unmatched)).random(values.shape, np.float32) - 0.5
        # Limit the noise, because a quantiser gives an all-zero channel an arbitrary step.
        return np.asarray(values + noise * np.minimum(step, np.abs(values).max()), np.float32)

    def _nearest(self, values: Array, step: Array) -> Array | None:
        if not values.size or not (candidates := self._by_size[values.size]):
            return None
        sample = np.linspace(0, values.size - 1, _SAMPLE).astype(int)
        distances = [np.abs(it.flat[sample] - values.flat[sample]).sum() for it in candidates]
        allowed = step + 1e-6 * np.abs(values)  # An int32 step can be below float32's error.
        for index in np.argsort(distances)[:4]:
            weights = np.asarray(candidates[index].reshape(values.shape), np.float32)
            is_far = ~(np.abs(weights - values) <= allowed)
            is_clipped = (weights > values) & (values == values.max())
            is_clipped |= (weights < values) & (values == values.min())
            if not (is_far & ~is_clipped).any() and is_far.mean() <= _MAX_CLIPPED:
                return weights
        return None
