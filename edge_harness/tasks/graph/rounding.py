"""Distinguish a quantised graph's rounding error from a fault, using its float reference.

The SNR cannot do that: normal 8-bit rounding and a wrong layer can give the same SNR. So the graph
is run again without its rounding, and must then equal the reference.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import onnx

from ...errors import Refused, WorkerError
from ...models.graphs.graph_file import GraphFile
from ...models.graphs.quantised.unrounding import UnknownQuantisation, Unrounder
from ...models.graphs.quantised.weights import FloatWeights
from ...models.graphs.variants import constants_of
from ...worker.wire.tensors import Tensors
from ..outputs import OutputCheck
from ..outputs.bounds import COARSEST_DB
from .expected import Expected

_UNROUNDED_DB = 50.0
_MARGIN_DB = (
    12.0  # Two samples of the same rounding noise can differ this much in their worst part.
)
_USEFUL_DB = 3.0
_TELLING_DB = 20.0
_MAX_FLOAT_BYTES = 3 << 29  # A graph is serialised as one protobuf message, of under 2 GiB.


@dataclass(frozen=True)
class Unrounded:
    """The outputs of a quantised graph that was run without its rounding."""

    outputs: Tensors
    lossy: Tensors | None
    """The outputs with the unmatched weights rounded again."""
    unmatched: list[str]


async def run_unrounded(
    graph: GraphFile, reference: GraphFile, run: Callable[[GraphFile], Awaitable[Tensors]]
) -> Unrounded:
    """Run the graph without its rounding. Raise UnknownQuantisation if that is not possible."""
    size = reference.stored_bytes * (1 if reference.format == "fp32" else 2)
    if size > _MAX_FLOAT_BYTES:
        raise UnknownQuantisation("it is too large to rewrite in float32")
    floats = constants_of(reference.read_with_weights())

    async def run_once(lossy: bool) -> tuple[Tensors, list[str]]:
        model, weights = graph.read_with_weights(), FloatWeights(floats.values())
        Unrounder(model, weights, lossy).rewrite()
        variant = graph.with_model(model)
        del model
        return await run(variant), weights.unmatched

    try:
        outputs, unmatched = await run_once(lossy=False)
        return Unrounded(outputs, (await run_once(lossy=True))[0] if unmatched else None, unmatched)
    except (Refused, WorkerError, onnx.checker.ValidationError) as error:
        problem = str(error).splitlines()[0]
        raise UnknownQuantisation(f"it does not run without rounding: {problem}") from None


def check_rounded(
    seen: Tensors,
    cpu: Expected,
    unrounded: Unrounded,
    expected: Expected,
    float_db: float,
    device_db: float,
) -> list[OutputCheck]:
    """Check the outputs `seen` of a quantised graph, whose outputs on the CPU are in `cpu`.

    `float_db` is the bound of the reference's format, and `device_db` that of the device's run.
    """

    def by_name(outputs: Tensors, other: Expected, least_db: float) -> dict[str, OutputCheck]:
        return {it.name: it for it in other.check(outputs, least_db, quantised=True)}

    losses = by_name(cpu.outputs, expected, _USEFUL_DB)
    exact = replace(expected, outputs=unrounded.outputs)
    noise = by_name(unrounded.lossy, exact, COARSEST_DB) if unrounded.lossy else {}
    checks = []
    for name, total in by_name(seen, expected, COARSEST_DB).items():
        if name not in seen or name not in expected.outputs:
            checks.append(total)
            continue
        file_db = min(_UNROUNDED_DB, float_db)
        if noise:
            file_db = min(file_db, noise[name].highest_bound_db - _MARGIN_DB)
        file = expected.check_one(name, unrounded.outputs, file_db, quantised=bool(noise))
        # The device rounds too, so it may differ from the CPU by about the CPU's own loss.
        loss = losses[name]
        run_db = min(device_db, loss.highest_bound_db - _MARGIN_DB)
        run = cpu.check_one(name, seen, device_db, quantised=True)
        if run.ok is False and cpu.check_one(name, seen, run_db, quantised=True).ok:
            run = replace(run, ok=True if run_db >= COARSEST_DB else None)
        ok, reason = _verdict(file, file_db, run, loss, unrounded.unmatched)
        shown = replace(total, least_snr_db=None, unrounded_snr_db=file.snr_db)
        checks.append(replace(shown, ok=ok, reason=reason))
    return checks


def _verdict(
    file: OutputCheck, file_db: float, run: OutputCheck, loss: OutputCheck, unmatched: list[str]
) -> tuple[bool | None, str | None]:
    if file.ok is None:
        return None, file.reason
    if not file.ok:
        more = f" and {len(unmatched) - 1} more" if unmatched[1:] else ""
        where = f'; the reference has no weights like "{unmatched[0]}"{more}' if unmatched else ""
        return False, f"which is damage: without rounding it is still {file.outcome}{where}"
    if run.ok is False:
        return False, f"and differs from the same file on the CPU: {run.outcome}"
    if loss.snr_db is None and loss.max_abs_error is None:
        return loss.ok, loss.reason
    if loss.highest_bound_db < _USEFUL_DB:
        return None, "and its scales leave too little to check; calibrate on inputs like these"
    if file_db < COARSEST_DB:
        return None, "and its rounding could hide damage; give the graph it was quantised from"
    if run.ok is None:
        return None, f"and its rounding could hide a fault of the device: {run.outcome}"
    return True, f"which is rounding: without it, {file.outcome}"


def without_proof(check: OutputCheck, why: str) -> OutputCheck:
    """Mark a passed output as unchecked if a fault could give the same SNR."""
    if not check.ok or check.highest_bound_db >= _TELLING_DB:
        return check
    return replace(check, ok=None, reason=f"which may be rounding or damage, because {why}")
