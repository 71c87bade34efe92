"""Find the layers that differ from the reference graph, by giving each the reference's inputs.

This runs on the CPU, so it finds the faults of the file: of its export or its quantisation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from ....models.graphs.formats import QUANTISED_OP
from ....sessions.cuts import CutFailed
from ....worker.wire.tensors import Array, Tensors
from ...outputs import least_snr_db
from ...outputs.bounds import COARSEST_DB
from ..rounding import UNROUNDED_DB
from .difference import describe, largest, snr_db
from .findings import Fault, NodeError, finite
from .layers import Layer, Layers, computing, in_qdq_form
from .matching import match_tensors
from .progress import counting
from .quantisation import OutputRange, run_without_rounding
from .values import Values, in_batches
from .workbench import FaultCut, GraphSample, Workbench

_HALF_DB = 3.0
_MAX_EFFECTS = 100  # Each one runs the rest of the graph.
_HARMLESS_DB = 40.0


@dataclass(frozen=True, eq=False)
class LayerError:
    """A layer's own error, on the sample where it is largest."""

    layer: Layer
    sample: GraphSample
    snr_db: float
    least_db: float
    is_quantised: bool = False
    damage: str | None = None
    """What is wrong with a quantised layer, apart from its rounding."""
    inherits_overflow: bool = False

    @property
    def is_wrong(self) -> bool:
        return bool(self.damage) or (self.snr_db < self.least_db and not self.inherits_overflow)

    @property
    def is_rounding(self) -> bool:
        return self.is_quantised and not self.damage


class ReferenceSearch:
    layers: Layers

    def __init__(self, bench: Workbench, samples: Sequence[GraphSample]) -> None:
        assert bench.reference
        self._bench, self._samples, self._reference = bench, samples, bench.reference
        self._graph = in_qdq_form(bench.own.graph)
        self._ops = {node.name: node.op_type for node in bench.own.graph.nodes}
        self._own: dict[GraphSample, Values] = {}
        self.errors: dict[Layer, LayerError] = {}
        self.unverified: list[str] = []
        files = (bench.own.file, bench.reference.file)
        formats = [it.format for it in files if it.format in ("fp16", "bf16")]
        self._float_db = least_snr_db(bench.cpu.route, *formats)
        if any(it.is_quantised for it in files):
            self._float_db = min(self._float_db, UNROUNDED_DB)

    async def run(self) -> None:
        first = self._samples[0]
        pairs = await match_tensors(self._own_values(first), _right(first))
        types = self._own_values(first).types, _right(first).types
        self.layers = Layers(self._graph, self._reference.graph, pairs, *types)
        for sample in counting(self._samples[1:], "Running the reference on the other samples"):
            for batch in in_batches(dict.fromkeys(pairs.values())):
                await _right(sample).compute(batch)
        failures = {}
        for layer in counting(self.layers.all, "Comparing each node with the reference"):
            try:
                self.errors[layer] = await self._measure(layer)
            except CutFailed as failure:
                failures[layer] = failure.first_line
        for layer in await self._equivalent(list(failures)):
            self.errors.pop(layer, None)
            failures.pop(layer, None)
        self.unverified = [
            f"{layer.node.name} does not run on the reference's tensors: {why}"
            for layer, why in failures.items()
        ]

    def blame_rounding_below(self, least_db: float) -> None:
        for layer, error in self.errors.items():
            if error.is_rounding:
                self.errors[layer] = replace(error, least_db=least_db)

    def faulty(self) -> list[LayerError]:
        return [error for error in self.errors.values() if error.is_wrong]

    def inexact(self) -> list[LayerError]:
        """Return the layers whose error is too large to be harmless, lowest SNR first."""
        errors = (it for it in self.errors.values() if it.snr_db < self._float_db + _HARMLESS_DB)
        return sorted(errors, key=lambda it: it.snr_db)

    async def by_effect(self, errors: list[LayerError]) -> list[LayerError]:
        """Sort the errors by what each one alone does to the outputs, the largest first.

        A small error can matter more than a large one, because some layers amplify it.
        """
        measured = counting(errors[:_MAX_EFFECTS], "Measuring each node's effect on the outputs")
        effects = {error: await self._effect_db(error.layer) for error in measured}
        return [*sorted(effects, key=effects.__getitem__), *errors[_MAX_EFFECTS:]]

    async def _effect_db(self, layer: Layer) -> float:
        """Return the outputs' SNR when the rest of the reference runs on this layer's output."""
        reference, sample = self._reference.graph, self._samples[0]
        right, place = _right(sample), reference.makers.get(layer.partner, -1)
        cone = reference.cone(
            reference.outputs, lambda it: it in right.types and reference.makers[it] <= place
        )
        values = right.load(cone.inputs)
        actual = await self._output(layer, self._values(layer, sample))
        seen = {layer.partner: actual.astype(right.types[layer.partner])}
        if layer.partner in cone.inputs:
            try:
                seen = await self._bench.cpu.run(reference.cut(cone, values), values | seen)
            except CutFailed:  # The rest of the graph cannot even take this output.
                return -math.inf
        wanted = await right.get([name for name in reference.outputs if name in seen])
        return min((snr_db(seen[name], it) for name, it in wanted.items()), default=math.inf)

    def to_keep(self, errors: Sequence[LayerError]) -> list[Layer]:
        """Return the layers to take from the reference in order to remove these errors.

        A tensor stays rounded unless its readers are kept in float too. And between a DQ and a Q
        node, ONNX Runtime quantises a float node's weights again.
        """
        layers = []
        for error in errors:
            is_rounded = OutputRange.of(self.layers, error.layer) and not error.damage
            layers += [error.layer, *(self.layers.readers(error.layer) if is_rounded else ())]
        return list(dict.fromkeys(layers))

    async def curve(self) -> list[NodeError]:
        return [
            NodeError(
                layer.node.name,
                self._op(layer),
                finite(error.snr_db),
                await self._accumulated_db(layer, self._samples[0]),
            )
            for layer, error in self.errors.items()
            if not error.inherits_overflow
        ]

    async def finding(self, error: LayerError) -> FaultCut:
        layer, load = error.layer, partial(self._values, error.layer, error.sample)
        nodes = [it.name for it in computing(self._graph, layer.cone) if it.name in self._ops]
        fault = Fault(
            layer.node.name if layer.node.name in self._ops else layer.node.name.rpartition("#")[0],
            self._op(layer),
            "quantisation" if error.is_rounding else "export",
            error.damage or await self._cause(error, load()),
            finite(error.snr_db),
            max(error.least_db, error.snr_db + _HALF_DB if error.damage else -math.inf),
            nodes or [layer.node.name],
            layer.tensor,
            error.sample.name,
            await self._accumulated_db(layer, error.sample),
            self.layers.reference_names(layer),
        )
        return FaultCut(fault, self._graph, layer.cone, self._bench.cpu, load)

    async def _equivalent(self, unrunnable: list[Layer]) -> list[Layer]:
        """Return the wrong layers whose errors cancel, as when two graphs scale at other places.

        After a real fault, the next layer is right on the reference's inputs. After a wrong pair,
        it is wrong too, and the two layers together are right.
        """
        wrong = {*unrunnable, *(it.layer for it in self.faulty() if not it.is_rounding)}
        readers = {it: self.layers.readers(it) for it in wrong}
        inner = {it for it in wrong if readers[it] and not wrong.isdisjoint(readers[it])}
        inner = {it for it in inner if set(it.tensors).isdisjoint(self._graph.outputs)}
        cleared: set[Layer] = set()
        for layer in counting([it for it in self.layers.all if it in wrong], "Checking the pairs"):
            if any(self.layers.makers.get(name) in inner for name in layer.cone.inputs):
                try:
                    error = await self._measure(self.layers.merged(layer, inner))
                except CutFailed:
                    continue
                if error.is_rounding or not error.is_wrong:
                    cleared.add(layer)
        for layer in reversed([it for it in self.layers.all if it in inner]):
            if cleared.issuperset(wrong.intersection(readers[layer])):
                cleared.add(layer)
        return list(cleared)

    async def _measure(self, layer: Layer) -> LayerError:
        sides = ((self._graph, layer.cone), (self._reference.graph, layer.reference_cone))
        here, there = (
            any(QUANTISED_OP.search(graph.nodes[it].op_type) for it in cone.nodes)
            for graph, cone in sides
        )
        least_db, errors = COARSEST_DB if here or there else self._float_db, []
        for sample in self._samples:
            values = self._values(layer, sample)
            error = LayerError(layer, sample, -math.inf, least_db, here or there)
            if self._overflows(layer, sample):
                return replace(error, inherits_overflow=True)
            actual = await self._output(layer, values)
            errors.append(replace(error, snr_db=snr_db(actual, values[layer.tensor])))
        worst = min(errors, key=lambda it: it.snr_db)
        if not here or there or worst.snr_db >= self._float_db:
            return worst
        damage = await self._damage(layer, self._values(layer, worst.sample))
        return replace(worst, damage=damage)

    async def _damage(self, layer: Layer, values: Tensors) -> str | None:
        seen = await run_without_rounding(
            self.layers, layer, values, self._bench.cpu, self._float_db
        )
        if not seen or seen.snr_db >= seen.least_db:
            return None
        cause = f"This is damage, not rounding: without rounding it is still {seen.snr_db:.1f} dB."
        if not math.isfinite(seen.snr_db):
            cause = "This is damage, not rounding."
        if seen.unmatched:
            cause += f' The reference has no weights like "{seen.unmatched[0]}".'
        return f"{cause} {describe(seen.output, values[layer.tensor], [], in_float16=False)}"

    async def _cause(self, error: LayerError, values: Tensors) -> str:
        layer, wanted = error.layer, values[error.layer.tensor]
        actual = await self._output(layer, values)
        if error.is_rounding and math.isfinite(error.snr_db):
            grid = OutputRange.of(self.layers, layer)
            if grid and snr_db(grid.rounded(wanted), wanted) < error.snr_db + _HALF_DB:
                return grid.describe(wanted)
            return self._weight_rounding(layer)
        inputs = [values[name] for name in layer.cone.inputs]
        seen = describe(actual, wanted, inputs, in_float16=actual.dtype == np.float16)
        return " ".join(filter(None, [self._difference_in_nodes(layer), seen]))

    def _weight_rounding(self, layer: Layer) -> str:
        nodes = [self._graph.nodes[number] for number in layer.cone.nodes]
        if any(node.op_type == "DynamicQuantizeLinear" for node in nodes):
            return "Its input and its weights lose too much when they are rounded."
        stored = self._graph.stored
        for node in (it for it in nodes if it.op_type == "DequantizeLinear"):
            weights, scale = (stored.get(name) for name in node.input[:2])
            if weights and scale and len(weights.dims) > 1 and math.prod(scale.dims) == 1:
                return "Its weights lose too much with one scale for all channels."
        return "Its weights lose too much when they are rounded."

    def _difference_in_nodes(self, layer: Layer) -> str | None:
        graph, reference = self._graph, self._reference.graph
        mine, theirs = computing(graph, layer.cone), computing(reference, layer.reference_cone)
        ops, their_ops = ([node.op_type for node in it] for it in (mine, theirs))
        if ops != their_ops:
            return f"The reference computes {', '.join(their_ops[:6]) or 'nothing'} here."
        for node, other in zip(mine, theirs, strict=True):
            own, right = ({it.name: _text(it) for it in each.attribute} for each in (node, other))
            for name in sorted(it for it in {*own, *right} if own.get(it) != right.get(it)):
                given, wanted = (it.get(name, "the default") for it in (own, right))
                return f"Its {name} is {given}, and the reference's is {wanted}."
            for name, partner in zip(node.input, other.input, strict=False):
                if name in graph.stored and partner in reference.stored:
                    values, wanted_values = graph.array(name), reference.array(partner)
                    if snr_db(values, wanted_values) < self._float_db:
                        return f'Its constant "{name}" differs from the reference\'s.'
        given_inputs = {self.layers.pairs[name] for name in layer.cone.inputs}
        for name in sorted(set(layer.reference_cone.inputs) - given_inputs):
            return f'The reference also reads "{name}" here.'
        return None

    async def _output(self, layer: Layer, values: Tensors) -> Array:
        inputs = {name: values[name] for name in layer.cone.inputs}
        cut = self._graph.cut(layer.cone, inputs)
        return (await self._bench.cpu.run(cut, inputs))[layer.tensor]

    def _values(self, layer: Layer, sample: GraphSample) -> Tensors:
        """Return the reference's inputs of the layer in the graph's types, and its output."""
        right, pairs = _right(sample), self.layers.pairs
        values = {layer.tensor: right.load([layer.partner])[layer.partner]}
        for name in layer.cone.inputs:
            array, dtype = right.load([pairs[name]])[pairs[name]], self.layers.types[name]
            if array.dtype != dtype and dtype.kind == "f":  # A mask keeps the lowest value.
                array = np.clip(array, np.finfo(dtype).min, np.finfo(dtype).max)
            values[name] = np.asarray(array, dtype)
        return values

    def _overflows(self, layer: Layer, sample: GraphSample) -> bool:
        """Return whether an input of the layer is too large for the type that holds it."""
        narrow = [name for name in layer.cone.inputs if self.layers.types[name] == np.float16]
        partners = _right(sample).load(self.layers.pairs[name] for name in narrow)
        return any(largest(it) > np.finfo(np.float16).max.item() for it in partners.values())

    async def _accumulated_db(self, layer: Layer, sample: GraphSample) -> float | None:
        own = self._own_values(sample)
        actual = (await own.get([layer.tensor]))[layer.tensor]
        return finite(snr_db(actual, _right(sample).load([layer.partner])[layer.partner]))

    def _own_values(self, sample: GraphSample) -> Values:
        if self._graph is sample.on_cpu.graph:
            return sample.on_cpu
        if sample not in self._own:
            self._own[sample] = Values(self._graph, self._bench.cpu, sample.inputs)
        return self._own[sample]

    def _op(self, layer: Layer) -> str:
        return self._ops.get(layer.node.name, layer.node.op_type)


def _right(sample: GraphSample) -> Values:
    assert sample.of_reference
    return sample.of_reference


def _text(attribute: onnx.AttributeProto) -> str:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.GraphProto | onnx.TensorProto):
        return "a tensor or a graph"
    if isinstance(value, bytes):
        return value.decode(errors="replace")[:60]
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:60]
