"""Split a quantised layer's error into damage, the rounding of its output, and the rest."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from ....models.graphs.quantised.clips import FloatClips
from ....models.graphs.quantised.unrounding import UnknownQuantisation, Unrounder
from ....models.graphs.quantised.weights import FloatWeights
from ....models.graphs.variants import constants_of
from ....sessions.cuts import CutFailed, CutSession
from ....worker.wire.tensors import Array, Tensors
from .difference import snr_db
from .layers import Layer, Layers
from .matching import rounding_chain

_MARGIN_DB = 10.0  # Weights without a match may cost this much more than their rounding does.


@dataclass(frozen=True)
class UnroundedOutput:
    """A layer's output when it is run without its rounding."""

    output: Array
    snr_db: float
    least_db: float
    unmatched: list[str]


async def run_without_rounding(
    layers: Layers, layer: Layer, values: Tensors, cpu: CutSession, least_db: float
) -> UnroundedOutput | None:
    """Return None if the layer's rounding is unknown. `values` has its inputs and right output."""
    graph, reference = layers.graph, layers.reference
    source = reference.with_weights(reference.cut(layer.reference_cone, {}))
    floats, clips = constants_of(source), FloatClips(source)

    async def run(lossy: bool) -> tuple[Array, list[str]]:
        cut, weights = (
            graph.with_weights(graph.cut(layer.cone, values)),
            FloatWeights(floats.values()),
        )
        Unrounder(cut, weights, clips, lossy).rewrite()
        return (await cpu.run(cut, values))[layer.tensor], weights.unmatched

    with suppress(UnknownQuantisation, CutFailed, onnx.checker.ValidationError):
        exact, unmatched = await run(lossy=False)
        seen_db = snr_db(exact, values[layer.tensor])
        if unmatched and seen_db < least_db:
            least_db = min(least_db, snr_db((await run(lossy=True))[0], exact) - _MARGIN_DB)
        return UnroundedOutput(exact, seen_db, least_db, unmatched)
    return None


@dataclass(frozen=True)
class OutputRange:
    """The integers that a layer's output is rounded to."""

    step: float
    low: float
    high: float

    @classmethod
    def of(cls, layers: Layers, layer: Layer) -> "OutputRange | None":
        graph, chain = layers.graph, rounding_chain(layers.graph, layer.tensor)
        node = graph.maker(chain[1]) if chain[1:] else None
        if not (
            node and node.op_type == "QuantizeLinear" and graph.stored.keys() >= {*node.input[1:]}
        ):
            return None
        scale, zero = [*map(graph.array, node.input[1:]), np.zeros((), np.uint8)][:2]
        if scale.size != 1 or zero.dtype.kind not in "iu":
            return None
        step, ends = float(scale.item()), np.iinfo(zero.dtype)
        return cls(step, (ends.min - zero.item()) * step, (ends.max - zero.item()) * step)

    def clipped(self, values: Array) -> Array:
        return np.asarray(np.clip(values.astype(np.float32), self.low, self.high))

    def rounded(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.rint(self.clipped(values) / self.step) * self.step)

    def describe(self, wanted: Array) -> str:
        """Say why rounding to this range costs so much."""
        spans = f"{wanted.min():.3g} to {wanted.max():.3g}"
        ends = f"{self.low:.3g} to {self.high:.3g}"
        if snr_db(self.clipped(wanted), wanted) < snr_db(self.rounded(wanted), wanted) + 3:
            return f"Saturated range: its output spans {spans}, but is clipped to {ends}."
        typical = float(np.sqrt(np.mean(np.square(self.clipped(wanted)))))
        return (
            f"Its output's range of {ends} is too wide: one step is {self.step:.3g}, "
            f"and a typical value is {typical:.3g}."
        )
