"""Measure how an inner tensor differs from its reference, and say in words what is wrong."""

import math
from collections.abc import Iterable

import numpy as np

from ....worker.wire.tensors import Array
from ...outputs.parts import IDENTICAL_DB

FLOAT16_MAX = 65504.0
LOST_DB = -IDENTICAL_DB
_MASKED = -1e4  # Attention masks are this value or lower.
_FLOAT16_SMALLEST = 6.2e-5
_EXPLAINED_DB = 10.0  # A description must account for nine tenths of the error's power.
_CHUNK = 1 << 18


def snr_db(actual: Array, wanted: Array) -> float:
    """Return the signal-to-noise ratio, or minus infinity for NaN, infinity or another shape.

    Positions that a mask hides on both sides are left out, because they would outweigh the rest.
    """
    if actual.shape != wanted.shape:
        return -math.inf
    if not wanted.size:
        return IDENTICAL_DB
    centre = float(wanted.mean()) if is_quantised(wanted) else 0.0
    lowest, signal, noise = float(wanted.min()), 0.0, 0.0
    flat = actual.reshape(-1), wanted.reshape(-1)
    for start in range(0, wanted.size, _CHUNK):
        seen, right = (it[start : start + _CHUNK].astype(np.float64) for it in flat)
        if not (lowest > _MASKED and right.max() < math.inf):
            counts = ~_is_excused(seen, right, lowest)
            seen, right = seen[counts], right[counts]
        with np.errstate(all="ignore"):
            seen -= right
            right -= centre
            signal, noise = signal + float(right @ right), noise + float(seen @ seen)
    if not noise:
        return IDENTICAL_DB
    if not math.isfinite(noise):
        return -math.inf
    return min(IDENTICAL_DB, 10 * (math.log10(signal) - math.log10(noise))) if signal else LOST_DB


def _is_excused(seen: Array, right: Array, lowest: float) -> Array:
    is_mask = (right <= _MASKED) & ((right == lowest) | (right < -6e4))
    is_same = (seen == right) | (np.isnan(seen) & np.isnan(right))
    return np.asarray((is_mask & (seen <= _MASKED)) | (is_same & ~np.isfinite(right)))


def is_quantised(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.itemsize <= 2


def is_within_a_step(actual: Array, wanted: Array) -> bool:
    """Return whether quantised values differ only as two correct roundings can."""
    if actual.shape != wanted.shape or not is_quantised(wanted):
        return False
    return bool(np.abs(actual.astype(np.int32) - wanted).max(initial=0) <= 1)


def has_overflowed(values: Array) -> bool:
    """Return whether float16 values are infinite. Minus infinity may be a mask."""
    return values.dtype == np.float16 and bool(np.isposinf(values).any())


def largest(values: Array) -> float:
    """Return the largest magnitude, without masks and infinities."""
    if values.dtype.kind != "f":
        return 0.0
    real = values[np.isfinite(values)]
    return float(np.abs(real[real > np.finfo(values.dtype).min / 2]).max(initial=0))


def describe(actual: Array, wanted: Array, inputs: Iterable[Array], in_float16: bool) -> str:
    """Say what the numbers show. `in_float16` means that the node computes in float16."""
    if actual.shape != wanted.shape:
        return f"Its output has the shape {list(actual.shape)}, not {list(wanted.shape)}."
    peak_in = max(map(largest, inputs), default=0.0)
    if in_float16 and (limit := _float16_limit(actual, wanted, peak_in)):
        return limit
    with np.errstate(all="ignore"):
        seen, right = (np.array(it, np.float64, ndmin=1) for it in (actual, wanted))
        for word, is_odd in (("NaN", np.isnan), ("infinite", np.isinf)):
            if count := np.count_nonzero(is_odd(seen) & np.isfinite(right)):
                return f"{count:,} of its {seen.size:,} output values are {word}."
        ignored = _is_excused(seen, right, right.min()) | ~np.isfinite(right)
        seen[ignored] = right[ignored] = 0
        if not seen.any():
            return "Its output is all zeros."
        plain = f"Its output differs by up to {np.abs(seen - right).max():.3g}, "
        plain += f"and the reference's values reach {np.abs(right).max():.3g}."
        found = (it(seen, right) for it in (_saturation, _factor, _order, _region))
        return next(filter(None, found), plain)


def _float16_limit(actual: Array, wanted: Array, peak_in: float) -> str | None:
    peak, limit = largest(wanted), f"and float16 ends at {FLOAT16_MAX:,.0f}."
    if has_overflowed(wanted):
        return f"Overflow in float16: its output goes beyond {FLOAT16_MAX:,.0f}."
    if peak > FLOAT16_MAX:
        return f"Overflow in float16: its output reaches {peak:.3g}, {limit}"
    if peak_in > FLOAT16_MAX:
        return f"Overflow in float16: its input reaches {peak_in:.3g}, {limit}"
    if 0 < peak < _FLOAT16_SMALLEST:
        return f"Underflow in float16: its output stays below {peak:.3g}."
    if peak_in**2 > FLOAT16_MAX and not (np.isfinite(actual).all() and actual.any()):
        return f"Probably overflow in float16: its input's square reaches {peak_in**2:.3g}, {limit}"
    return None


def _explains(model: Array, seen: Array, right: Array) -> bool:
    left, *others = (float(np.square(seen - it).sum()) for it in (model, right, seen.mean()))
    return left * 10 ** (_EXPLAINED_DB / 10) < min(others)


def _saturation(seen: Array, right: Array) -> str | None:
    low, high = seen.min(), seen.max()
    if low == high or not _explains(np.clip(right, low, high), seen, right):
        return None
    return (
        f"Saturated range: its output stays between {low:.3g} and {high:.3g}, "
        f"but should span {right.min():.3g} to {right.max():.3g}."
    )


def _factor(seen: Array, right: Array) -> str | None:
    factor, offset = (seen * right).sum() / np.square(right).sum(), (seen - right).mean()
    if _explains(right * factor, seen, right):
        return f"Its output is {factor:.4g} times the right one."
    return (
        f"Its output is off by {offset:+.3g}." if _explains(right + offset, seen, right) else None
    )


def _order(seen: Array, right: Array) -> str | None:
    ordered = [np.sort(it, axis=None) for it in (seen, right)]
    is_same = np.allclose(ordered[0], ordered[1], rtol=1e-3, atol=1e-4 * np.abs(right).max())
    is_moved = np.square(seen - right).sum() > 1e4 * np.square(ordered[0] - ordered[1]).sum()
    return "Its output has the right values in the wrong order." if is_same and is_moved else None


def _region(seen: Array, right: Array) -> str | None:
    """Describe the narrowest range of one axis that holds nearly all of the error."""
    power, found = np.square(seen - right), []
    for axis, size in enumerate(power.shape):
        along = power.sum(tuple(it for it in range(power.ndim) if it != axis))
        wrong = np.flatnonzero(along > 1e-5 * along.max())
        if wrong.size and size - (width := wrong[-1] - wrong[0] + 1) >= min(4, size / 4):
            where = f"index {wrong[0]}" if width == 1 else f"indices {wrong[0]} to {wrong[-1]}"
            found.append((width / size, f"{where} of axis {axis}"))
    return f"Its output {list(seen.shape)} is wrong only at {min(found)[1]}." if found else None
