"""A graph's outputs against a reference's. Each is judged alone, so a small one cannot hide."""

import math
from dataclasses import dataclass

import numpy as np

from ..routes.resolve import ResolvedRoute
from ..worker.wire.tensors import Array, Tensors

# The least signal-to-noise ratio, in dB. How these were set is in docs/graphs.md.
_LEAST_SNR_DB = {"fp32": 70.0, "fp16": 35.0, "bf16": 20.0, "a16w8": 15.0, "a16w16": 15.0}
_LEAST_FOR_COARSER_FORMATS = 10.0
_IDENTICAL_DB = 200.0


@dataclass(frozen=True)
class OutputCheck:
    name: str
    ok: bool | None
    """None if there was nothing to compare it with."""
    max_abs_error: float | None = None
    snr_db: float | None = None
    least_snr_db: float | None = None
    reason: str | None = None

    def __str__(self) -> str:
        figures = (
            "" if self.snr_db is None else f"{self.snr_db:.1f} dB (least {self.least_snr_db:g})"
        )
        return f"{self.name}: {self.reason or figures or 'equal'}"


def least_snr_db(route: ResolvedRoute, *formats: str) -> float:
    """The bound of the coarsest of the formats, and of what the device really computes in."""
    formats, provider = (*formats, route.float32_runs_as), route.spec.provider
    if provider and "soc_model" in provider.options:  # An emulator of a chip computes as it does.
        formats = (*formats, provider.float32_runs_as)
    return min(_LEAST_SNR_DB.get(each, _LEAST_FOR_COARSER_FORMATS) for each in formats)


def check_outputs(outputs: Tensors, expected: Tensors, least_db: float) -> list[OutputCheck]:
    return [
        _check(name, outputs[name], expected[name], least_db)
        if name in outputs and name in expected
        else OutputCheck(name, False, reason="only one of the two graphs has it")
        for name in {**outputs, **expected}
    ]


def _check(name: str, seen: Array, expected: Array, least_db: float) -> OutputCheck:
    if seen.shape != expected.shape:
        return OutputCheck(name, False, reason=f"its shape is {seen.shape}, not {expected.shape}")
    if not expected.size:
        return OutputCheck(name, None, reason="it is empty on both sides; give real --inputs")
    ours, theirs = seen.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    if np.isnan(theirs).any():
        return OutputCheck(name, None, reason="the reference gives NaN; give real --inputs")
    finite = np.isfinite(theirs)
    if not np.isfinite(ours[finite]).all() or (ours[~finite] != theirs[~finite]).any():
        return OutputCheck(name, False, reason="it holds NaN, or infinities that differ")
    signal, error = theirs[finite], ours[finite] - theirs[finite]
    largest = float(np.abs(error).max(initial=0))
    # Indices and masks are right or wrong. Narrow integers are quantised values.
    if expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and expected.itemsize > 2):
        wrong = np.count_nonzero(seen != expected)
        return OutputCheck(
            name, not wrong, largest, reason=f"{wrong} values differ" if wrong else None
        )
    if not largest:
        return OutputCheck(name, True, 0.0, _IDENTICAL_DB, least_db)
    if expected.dtype.kind in "iu" and np.ptp(signal):  # A zero point is no signal.
        signal = signal - signal.mean()
    if not signal.any():
        return OutputCheck(name, False, largest, reason="the reference gives only zeros")
    snr_db = min(_IDENTICAL_DB, _decibels(signal) - _decibels(error))
    return OutputCheck(name, snr_db >= least_db, largest, snr_db, least_db)


def _decibels(values: Array) -> float:
    scale = float(np.abs(values).max())  # So that squaring neither overflows nor vanishes.
    return 20 * (math.log10(scale) + math.log10(float(np.linalg.norm(values / scale))))
