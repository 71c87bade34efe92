"""Find the worst row or channel of an output, so that large values cannot hide small ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...worker.wire.tensors import Array

IDENTICAL_DB = 200.0
_ALLOWANCE_DB = 15.0  # The worst of many parts is always worse than the whole.
_GAP_OCTAVES = 5
_MIN_VALUES = 4  # Fewer values can all be near zero by chance.
_RESIDUE = 3e-4  # A part this much smaller than the typical part may be only rounding error.
_FLOAT16_UNDERFLOW = 6e-4  # Ten times the smallest normal float16, which a device may flush.
_ORDINARY = 10.0  # The usual largest size of a score or logit, even beside a huge mask value.


@dataclass(frozen=True)
class OutputPart:
    name: str
    snr_db: float

    @property
    def as_whole_db(self) -> float:
        """The highest bound for the whole output at which this part still passes."""
        return self.snr_db + min(_ALLOWANCE_DB, max(0.0, self.snr_db))


def least_part_db(least_db: float) -> float:
    return least_db - min(_ALLOWANCE_DB, max(0.0, least_db / 2))


def ratio_db(signal: Array, error: Array) -> float:
    if not error.any():
        return IDENTICAL_DB
    return min(IDENTICAL_DB, _decibels(signal) - _decibels(error))


def _decibels(values: Array) -> float:
    scale = float(np.abs(values).max())  # Scaling keeps the squares from overflow and underflow.
    return 20 * (math.log10(scale) + math.log10(float(np.linalg.norm(values / scale))))


def size_limits(signal: Array) -> list[float]:
    """Return the magnitudes that separate much larger values, such as masks, from the others."""
    octaves, counts = np.unique(np.frexp(signal[signal != 0])[1], return_counts=True)
    gaps, below = np.diff(octaves), np.cumsum(counts)[:-1]
    is_limit = (gaps >= _GAP_OCTAVES) & (below >= _MIN_VALUES)
    is_limit |= (gaps >= 2 * _GAP_OCTAVES) & (octaves[1:] > 2 * _GAP_OCTAVES)
    return [math.ldexp(1, int(octave) - 1) for octave in octaves[1:][is_limit][-3:]]


def worst_part(signal: Array, error: Array, quantised: bool, underflows: bool) -> OutputPart | None:
    """Return the row, channel or range of values with the lowest SNR, if there are several.

    `underflows` means that the values may have passed through float16.
    """
    floor = _FLOAT16_UNDERFLOW if underflows else 0.0
    parts = list(_slices(signal, error, quantised, floor))
    for limit in size_limits(signal):
        is_small, where = np.abs(signal) < limit, f"the values below {limit:.2g}"
        small, its_error = signal * is_small, error * is_small
        least = max(floor, min(limit, _ORDINARY) * (0.1 if quantised else 1e-3))
        # Zeros add no signal, so they do not count towards the floor either.
        floored = np.maximum(np.abs(small), least * (small != 0))
        parts.append(OutputPart(where, ratio_db(floored, its_error)))
        slices = _slices(small, its_error, quantised, least)
        parts += [OutputPart(f"{it.name}, {where}", it.snr_db) for it in slices]
    return min(parts, key=lambda part: part.snr_db, default=None)


def _slices(signal: Array, error: Array, quantised: bool, floor: float) -> Iterator[OutputPart]:
    """Yield the worst index of each axis, and the worst row."""
    axes = [axis for axis, size in enumerate(signal.shape) if size > 1]
    groups = [tuple(other for other in axes if other != axis) for axis in axes]
    groups += [(axes[-1],)] if len(axes) > 2 else []
    peak = float(np.abs(signal).max())
    with np.errstate(all="ignore"):
        power, noise = np.square(signal / peak), np.square(error / peak)
        squares, is_nonzero = np.square(power), signal + error != 0
        least_power, ordinary = np.square([floor / peak, min(1, _ORDINARY / peak)])
    for over in groups:
        count = math.prod(signal.shape[axis] for axis in over)
        own, fourth, errors = (it.mean(over, keepdims=True) for it in (power, squares, noise))
        has_own_scale = count * np.square(own) >= _MIN_VALUES * np.maximum(fourth, 1e-300)
        if quantised:
            # One step size serves the whole tensor, so a small part has as much noise as a large
            # one. Rounding does not excuse a part that is lost completely.
            is_lost = ~is_nonzero.any(over, keepdims=True)
            has_own_scale &= is_lost & (own > ordinary / 255**2)
        typical = _RESIDUE**2 * np.median(own[own > 0])
        scale = np.maximum(own, np.where(has_own_scale, typical, own.mean()))
        # The noise of a few values varies widely.
        scale = np.maximum(scale, least_power) * np.where(has_own_scale, 1, 1 + 12 / count)
        shares = errors / scale
        worst = np.unravel_index(shares.argmax(), shares.shape)
        index = ", ".join(":" if axis in over else str(at) for axis, at in enumerate(worst))
        yield OutputPart(f"[{index}]", -10 * math.log10(np.clip(shares[worst], 1e-20, 1e20)))
