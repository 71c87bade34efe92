"""Compare each output with the reference's: as a whole, in parts, and by its decisions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...worker.wire.tensors import Array, Tensors
from .bounds import COARSEST_FLOAT_DB, FLOAT32_DB
from .decisions import Ranking, changed_top_choice, count_wrong_indices
from .parts import IDENTICAL_DB, OutputPart, least_part_db, ratio_db, worst_part


@dataclass(frozen=True)
class OutputCheck:
    name: str
    ok: bool | None
    """Whether the output passed. None if it could not be compared."""
    max_abs_error: float | None = None
    snr_db: float | None = None
    least_snr_db: float | None = None
    reason: str | None = None
    worst_part: OutputPart | None = None
    """The row, channel or range of values with the lowest SNR."""
    unrounded_snr_db: float | None = None
    """The SNR of a quantised graph when it is run without its rounding."""
    sample: str | None = None
    """The file with the inputs, if --inputs is a folder."""

    def __str__(self) -> str:
        return f"{self.name}{f' on {self.sample}' if self.sample else ''}: {self.outcome}"

    @property
    def outcome(self) -> str:
        least = "" if self.least_snr_db is None else f" (min {self.least_snr_db:.3g})"
        snr = "" if self.snr_db is None else f"{self.snr_db:.1f} dB{least}"
        return ", ".join(filter(None, [snr, self.reason])) or "equal"

    @property
    def highest_bound_db(self) -> float:
        """The highest bound at which both the whole output and its worst part would pass."""
        whole = IDENTICAL_DB if self.snr_db is None else self.snr_db
        return min(whole, self.worst_part.as_whole_db) if self.worst_part else whole


def check_outputs(
    outputs: Tensors,
    expected: Tensors,
    least_db: float,
    rankings: Mapping[str, Ranking] | None = None,
    quantised: bool = False,
) -> list[OutputCheck]:
    """Check every output that either side has.

    `rankings` has the scores behind the outputs that are indices. `quantised` means that one side
    rounds values to integers, which a bound below that of every float format also implies.
    """
    quantised = quantised or least_db < COARSEST_FLOAT_DB
    return [
        _check(name, outputs[name], expected[name], least_db, (rankings or {}).get(name), quantised)
        if name in outputs and name in expected
        else OutputCheck(name, False, reason="only one of the two graphs has this output")
        for name in {**outputs, **expected}
    ]


def badness(check: OutputCheck) -> tuple[int, float]:
    return (True, None, False).index(check.ok), -check.highest_bound_db


def worst_checks(samples: Iterable[Iterable[OutputCheck]]) -> list[OutputCheck]:
    """Return each output's worst result over the samples."""
    worst: dict[str, OutputCheck] = {}
    for check in (it for checks in samples for it in checks):
        worst[check.name] = max(worst.get(check.name, check), check, key=badness)
    return list(worst.values())


def is_discrete(output: Array) -> bool:
    """Return whether the output holds indices or a mask, which have no SNR."""
    return output.dtype.kind == "b" or (output.dtype.kind in "iu" and output.itemsize > 2)


def _check(
    name: str, seen: Array, expected: Array, least_db: float, ranks: Ranking | None, quantised: bool
) -> OutputCheck:
    if seen.shape != expected.shape:
        return OutputCheck(name, False, reason=f"the shape is {seen.shape}, not {expected.shape}")
    if not expected.size:
        return OutputCheck(name, None, reason="both outputs are empty; give real --inputs")
    actual, wanted = (np.array(it, np.float64, ndmin=1) for it in (seen, expected))
    if np.isnan(wanted).any():
        return OutputCheck(name, None, reason="the reference gives NaN; give real --inputs")
    finite = np.isfinite(wanted)
    if not np.isfinite(actual[finite]).all() or (actual[~finite] != wanted[~finite]).any():
        return OutputCheck(name, False, reason="the output has NaN, or different infinities")
    actual[~finite] = wanted[~finite] = 0
    error, kind = actual - wanted, expected.dtype.kind
    largest = float(np.abs(error).max())
    is_exact = is_discrete(expected)
    is_one_answer = is_exact and expected.size == 1
    if not (largest or (ranks.scores if ranks else wanted).any() or is_one_answer):
        reason = "both sides give only zeros, which proves nothing; give real --inputs"
        return OutputCheck(name, None, 0.0, reason=reason)
    if ranks:
        wrong = count_wrong_indices(seen, expected, ranks, least_db)
        reason = f"{wrong} indices select other values" if wrong else "equal except for ties"
        return OutputCheck(name, not wrong, largest, reason=reason if largest else None)
    if is_exact:
        wrong = int(np.count_nonzero(seen != expected))
        return OutputCheck(
            name, not wrong, largest, reason=f"{wrong} values differ" if wrong else None
        )
    if not largest:
        return OutputCheck(name, True, 0.0, IDENTICAL_DB, least_db)
    signal = wanted
    if kind in "iu" and np.ptp(wanted):  # Narrow integers are quantised, around a zero point.
        signal = wanted - wanted.mean()
    if not signal.any():
        return OutputCheck(name, False, largest, reason="the reference gives only zeros")

    snr_db = ratio_db(signal, error)
    part = worst_part(signal, error, quantised or kind in "iu", least_db < FLOAT32_DB)
    check = OutputCheck(name, snr_db >= least_db, largest, snr_db, least_db, worst_part=part)
    if check.ok and part and part.as_whole_db < least_db:
        reason = f"but {part.snr_db:.1f} dB (min {least_part_db(least_db):.3g}) at {part.name}"
        return replace(check, ok=False, reason=reason)
    if check.ok and (change := changed_top_choice(actual, wanted, least_db)):
        return replace(check, ok=False, reason=f"but {change}")
    return check
