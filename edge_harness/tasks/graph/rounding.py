"""Distinguish a quantised graph's rounding error from a fault, using its float reference.

The SNR cannot do that: normal 8-bit rounding and a wrong layer can give the same SNR. So the graph
is run again without its rounding, and must then equal the reference.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import onnx

from ...errors import Refused, WorkerError
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.quantised.clips import FloatClips
from ...models.graphs.quantised.unrounding import UnknownQuantisation, Unrounder
from ...models.graphs.quantised.weights import FloatWeights
from ...models.graphs.variants import constants_of
from ...worker.wire.tensors import Tensors
from ..outputs import OutputCheck
from ..outputs.bounds import COARSEST_DB
from ..outputs.check import is_discrete
from ..outputs.decisions import count_wrong_indices
from .expected import Expected, with_scores

UNROUNDED_DB = 50.0
_MARGIN_DB = (
    12.0  # Two samples of the same rounding noise can differ this much in their worst part.
)
_USEFUL_DB = 3.0
_CONCLUSIVE_DB = 20.0  # Under a lower bound, a damaged output can pass too.
_HALF_DB = 3.0  # Half of the noise power.
_FEW = 0.1  # The share of an output's decisions that rounding may change.
_RECALIBRATE = "calibrate on inputs like these"
_MAX_FLOAT_BYTES = 3 << 29  # A graph is serialised as one protobuf message, of under 2 GiB.


@dataclass(frozen=True)
class Unrounded:
    """The outputs of a quantised graph that was run without its rounding."""

    exact: Expected
    lossy: Expected | None
    """The outputs with the unmatched weights rounded again."""
    saturated: Expected | None
    """The outputs with the activations clipped to their integer ranges."""
    unmatched: list[str]


@dataclass(frozen=True)
class RoundingBounds:
    """The minimum SNRs that the number formats set."""

    reference_db: float
    quantised_db: float
    """The bound of the graph's format on the device."""
    device_float_db: float


async def run_unrounded(
    graph: GraphFile, reference: GraphFile, run: Callable[[GraphFile], Awaitable[list[Expected]]]
) -> list[Unrounded]:
    """Run each sample without rounding. Raise UnknownQuantisation if that is not possible."""
    size = reference.stored_bytes * (1 if reference.format == "fp32" else 2)
    if size > _MAX_FLOAT_BYTES:
        raise UnknownQuantisation("it is too large to rewrite in float32")
    source = reference.read_with_weights()
    floats, clips = constants_of(source), FloatClips(source)
    del source

    async def run_once(
        lossy: bool = False, saturate: bool = False
    ) -> tuple[list[Expected], list[str], bool]:
        model, weights = with_scores(graph).read_with_weights(), FloatWeights(floats.values())
        unrounder = Unrounder(model, weights, clips, lossy, saturate)
        unrounder.rewrite()
        variant, can_saturate = graph.with_model(model), unrounder.can_saturate
        del model, unrounder
        return await run(variant), weights.unmatched, can_saturate

    try:
        exact, unmatched, can_saturate = await run_once()
        lossy = (await run_once(lossy=True))[0] if unmatched else []
        saturated = (await run_once(saturate=True))[0] if can_saturate else []
        return [Unrounded(*each, unmatched) for each in zip_longest(exact, lossy, saturated)]
    except (Refused, WorkerError, onnx.checker.ValidationError) as error:
        problem = str(error).splitlines()[0]
        raise UnknownQuantisation(f"it does not run without rounding: {problem}") from None


def check_rounded(
    seen: Tensors, cpu: Expected, unrounded: Unrounded, expected: Expected, bounds: RoundingBounds
) -> list[OutputCheck]:
    """Check the outputs `seen` of a quantised graph, whose outputs on the CPU are in `cpu`."""
    exact = replace(unrounded.exact, padding=expected.padding)
    checks = []
    for total in expected.check(seen, COARSEST_DB, quantised=True):
        name = total.name
        if name not in seen or name not in expected.outputs:
            checks.append(total)
            continue
        loss = _measure(name, cpu, exact if name in cpu.rankings else expected)
        file_db = min(UNROUNDED_DB, bounds.reference_db)
        if unrounded.lossy:
            noise = _measure(name, unrounded.lossy, exact)
            file_db = min(file_db, noise.highest_bound_db - _MARGIN_DB)
        file = _check_file(name, unrounded, expected, file_db)
        run = _check_device(name, seen, cpu, expected, loss, bounds)
        clipping = _measure(name, unrounded.saturated, exact) if unrounded.saturated else None
        doubt = _calibration_doubt(loss, clipping) or _decision_doubt(name, cpu, expected)
        ok, reason = _verdict(file, file_db, run, loss, doubt, unrounded.unmatched)
        shown = replace(total, least_snr_db=None, unrounded_snr_db=file.snr_db)
        checks.append(replace(shown, ok=ok, reason=reason))
    return checks


def _measure(name: str, seen: Expected, other: Expected) -> OutputCheck:
    """Compare an output, or the scores behind it, to get its SNR."""
    if name in seen.rankings:
        seen, other = seen.scores(), other.scores()
    return other.check_one(name, seen.outputs, _USEFUL_DB, quantised=True)


def _check_file(
    name: str, unrounded: Unrounded, expected: Expected, least_db: float
) -> OutputCheck:
    """Compare an output of the unrounded graph with the reference's."""
    exact, lossy = unrounded.exact, unrounded.lossy
    file = expected.check_one(name, exact.outputs, least_db, quantised=bool(lossy))
    if file.ok is not False or not lossy or not _has_decisions(name, exact.outputs, expected):
        return file
    # Unmatched weights are still rounded, and that can change a decision.
    if name in exact.rankings and name in expected.rankings:
        scores = expected.scores().check_one(name, exact.scores().outputs, least_db, quantised=True)
        noise = 1.0 if scores.ok else 0.0  # Correct scores can explain any number of changes.
    else:
        noise = _changed_share(name, lossy.outputs, replace(expected, outputs=exact.outputs))
    if _changed_share(name, exact.outputs, expected) > _FEW + noise * 10 ** (_MARGIN_DB / 20):
        return file
    reason = f"{file.reason}, which may be rounding or damage; give the graph it was quantised from"
    return replace(file, ok=None, reason=reason)


def _check_device(
    name: str,
    seen: Tensors,
    cpu: Expected,
    expected: Expected,
    loss: OutputCheck,
    bounds: RoundingBounds,
) -> OutputCheck:
    """Compare the device's output with that of the same file on the CPU."""
    flat = cpu.check_one(name, seen, bounds.quantised_db, quantised=True)
    # The device rounds too, so it may differ from the CPU by about the CPU's own loss.
    if name not in cpu.rankings and _has_decisions(name, seen, cpu):
        changed = _changed_share(name, seen, cpu)
        if flat.ok is not False or changed > _FEW:
            return flat
        is_rounding = changed <= 2 * _changed_share(name, cpu.outputs, expected)
        return replace(flat, ok=is_rounding or None)
    least_db = min(bounds.device_float_db, loss.highest_bound_db - _MARGIN_DB)
    run = cpu.check_one(name, seen, least_db, quantised=True)
    if flat.ok is False and run.ok:
        return replace(flat, ok=True if least_db >= COARSEST_DB else None)
    if flat.ok and not run.ok:
        return replace(run, ok=None)
    return flat


def _has_decisions(name: str, seen: Tensors, other: Expected) -> bool:
    """Return whether the output holds indices or a mask, of the same shape on both sides."""
    wanted = other.outputs[name]
    return is_discrete(wanted) and bool(wanted.size) and seen[name].shape == wanted.shape


def _changed_share(name: str, seen: Tensors, other: Expected) -> float:
    """Return the share of the decisions that differ. Close scores, where known, count as equal."""
    wanted = other.outputs[name]
    is_real = np.ones(wanted.shape, bool)
    if name in other.padding:
        is_real[other.padding[name]] = False
    chosen = np.where(is_real, seen[name], wanted)
    if ranking := other.rankings.get(name):
        return count_wrong_indices(chosen, wanted, ranking, COARSEST_DB) / int(is_real.sum())
    # Count against the rarer values, so that a sparse mask cannot be lost unnoticed.
    counts = np.unique(wanted[is_real], return_counts=True)[1]
    return int(np.count_nonzero(chosen != wanted)) / max(1, 2 * int(counts.sum() - counts.max()))


def _calibration_doubt(loss: OutputCheck, clipping: OutputCheck | None) -> str | None:
    if loss.highest_bound_db < _USEFUL_DB:
        return f"and its scales leave too little to check; {_RECALIBRATE}"
    if not clipping or clipping.snr_db is None or loss.snr_db is None:
        return None
    if loss.highest_bound_db < _CONCLUSIVE_DB and clipping.snr_db < loss.snr_db + _HALF_DB:
        return f"and most of its error comes from values outside its ranges; {_RECALIBRATE}"
    return None


def _decision_doubt(name: str, cpu: Expected, expected: Expected) -> str | None:
    if not is_discrete(expected.outputs[name]) or not expected.outputs[name].size:
        return None
    is_comparable = _has_decisions(name, cpu.outputs, expected)
    if is_comparable and _changed_share(name, cpu.outputs, expected) <= _FEW:
        return None
    return f"and its rounding changes too many decisions; {_RECALIBRATE}"


def _verdict(
    file: OutputCheck,
    file_db: float,
    run: OutputCheck,
    loss: OutputCheck,
    doubt: str | None,
    unmatched: list[str],
) -> tuple[bool | None, str | None]:
    if file.ok is False:
        more = f" and {len(unmatched) - 1} more" if unmatched[1:] else ""
        where = f'; the reference has no weights like "{unmatched[0]}"{more}' if unmatched else ""
        return False, f"which is damage: without rounding it is still {file.outcome}{where}"
    if run.ok is False:
        return False, f"and differs from the same file on the CPU: {run.outcome}"
    if file.ok is None:
        return None, file.reason
    if loss.snr_db is None and loss.max_abs_error is None:
        return loss.ok, loss.reason
    if doubt:
        return None, doubt
    if file_db < COARSEST_DB:
        return None, "and its rounding could hide damage; give the graph it was quantised from"
    if run.ok is None:
        return None, f"and rounding or a fault makes the device differ from the CPU: {run.outcome}"
    return True, f"which is rounding: without it, {file.outcome}"


def without_proof(check: OutputCheck, why: str) -> OutputCheck:
    """Mark a passed output as unchecked if a fault could give the same SNR."""
    if not check.ok or check.highest_bound_db >= _CONCLUSIVE_DB:
        return check
    return replace(check, ok=None, reason=f"which may be rounding or damage, because {why}")
