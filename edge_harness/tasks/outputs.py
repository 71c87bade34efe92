"""Compare a graph's outputs with a reference's, one by one, so that no small output is missed."""

import math
from dataclasses import dataclass

import numpy as np

from ..routes.resolve import ResolvedRoute
from ..worker.wire.tensors import Array, Tensors

# The minimum signal-to-noise ratio in dB. docs/graphs.md explains how the values were chosen.
_MIN_SNR_DB = {"fp32": 70.0, "fp16": 35.0, "bf16": 20.0, "a16w8": 15.0, "a16w16": 15.0}
_MIN_SNR_DB_OF_COARSER_FORMATS = 10.0
_IDENTICAL_DB = 200.0


@dataclass(frozen=True)
class OutputCheck:
    name: str
    ok: bool | None
    """Whether the output passed. None if it could not be compared."""
    max_abs_error: float | None = None
    snr_db: float | None = None
    least_snr_db: float | None = None
    reason: str | None = None

    def __str__(self) -> str:
        snr = "" if self.snr_db is None else f"{self.snr_db:.1f} dB (min {self.least_snr_db:g})"
        return f"{self.name}: {self.reason or snr or 'equal'}"


def least_snr_db(route: ResolvedRoute, *formats: str) -> float:
    """Return the SNR bound of the least precise format, including the device's own format."""
    formats, provider = (*formats, route.float32_runs_as), route.spec.provider
    if provider and "soc_model" in provider.options:  # An emulator uses the chip's precision.
        formats = (*formats, provider.float32_runs_as)
    return min(_MIN_SNR_DB.get(each, _MIN_SNR_DB_OF_COARSER_FORMATS) for each in formats)


def check_outputs(outputs: Tensors, expected: Tensors, least_db: float) -> list[OutputCheck]:
    return [
        _check(name, outputs[name], expected[name], least_db)
        if name in outputs and name in expected
        else OutputCheck(name, False, reason="only one of the two graphs has this output")
        for name in {**outputs, **expected}
    ]


def _check(name: str, seen: Array, expected: Array, least_db: float) -> OutputCheck:
    if seen.shape != expected.shape:
        return OutputCheck(name, False, reason=f"the shape is {seen.shape}, not {expected.shape}")
    if not expected.size:
        return OutputCheck(name, None, reason="both outputs are empty; give real --inputs")
    actual, wanted = seen.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    if np.isnan(wanted).any():
        return OutputCheck(name, None, reason="the reference gives NaN; give real --inputs")
    finite = np.isfinite(wanted)
    if not np.isfinite(actual[finite]).all() or (actual[~finite] != wanted[~finite]).any():
        return OutputCheck(name, False, reason="the output has NaN, or different infinities")
    signal, error = wanted[finite], actual[finite] - wanted[finite]
    largest = float(np.abs(error).max(initial=0))
    # Indices and masks must match exactly. Narrow integers are quantised values.
    if expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and expected.itemsize > 2):
        wrong = np.count_nonzero(seen != expected)
        return OutputCheck(
            name, not wrong, largest, reason=f"{wrong} values differ" if wrong else None
        )
    if not largest:
        return OutputCheck(name, True, 0.0, _IDENTICAL_DB, least_db)
    if expected.dtype.kind in "iu" and np.ptp(signal):  # The zero point is not part of the signal.
        signal = signal - signal.mean()
    if not signal.any():
        return OutputCheck(name, False, largest, reason="the reference gives only zeros")
    snr_db = min(_IDENTICAL_DB, _decibels(signal) - _decibels(error))
    return OutputCheck(name, snr_db >= least_db, largest, snr_db, least_db)


def _decibels(values: Array) -> float:
    scale = float(np.abs(values).max())  # Scaling keeps the squares from overflow and underflow.
    return 20 * (math.log10(scale) + math.log10(float(np.linalg.norm(values / scale))))
