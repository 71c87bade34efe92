"""Pair a graph's float tensors with those of its reference: by name, and then by structure."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ....models.graphs.cutting import Cuttable
from ....worker.wire.tensors import Array
from .progress import counting
from .steps import unsendable_tensors
from .values import Values, in_batches

ROUNDING_OPS = ("QuantizeLinear", "DequantizeLinear")
_QUANTISER_SUFFIX = re.compile(r"_(quantized|(Deq|Q)uantizeLinear_(In|Out)put)$")
_FOLDED_OPS = ("Relu", "Clip", "BatchNormalization")
_SKETCH_VALUES = 256
_RELATED = 0.5  # The correlation above which two tensors probably stand for the same values.


@dataclass(frozen=True)
class _Sketched:
    name: str
    aliases: tuple[str, ...]
    ops: frozenset[str]
    shape: tuple[int, ...]
    sketch: Array
    """A fixed selection of the values, centred and scaled to length 1."""
    is_signed: bool
    """Whether any value is negative. This shows a folded Relu even after an earlier fault."""


async def match_tensors(own: Values, reference: Values) -> dict[str, str]:
    """Return the reference's tensor for each tensor of the graph that has one, in graph order.

    A quantised tensor is paired where it is dequantised. Before that, it can lack a Relu that the
    quantiser folded into its range.
    """
    mine = await _describe(own, "Running the graph")
    theirs = await _describe(reference, "Running the reference")
    shared = set(own.graph.outputs).intersection(reference.graph.outputs, reference.types)
    pairs = {name: name for name in shared}
    pairs = _pair_by_name(mine, theirs, reference.graph) | pairs
    taken = set(pairs.values())
    # A tensor can have one DQ node for each reader. They all stand for the same values.
    sources = {it.name: _source(own.graph, it.name) for it in mine if it.name not in pairs}
    left = {sources[it.name]: it for it in mine if it.name in sources}
    in_order = [left[name] for name in own.graph.makers if name in left]
    aligned = _align(in_order, [it for it in theirs if it.name not in taken])
    by_source = {sources[name]: other for name, other in aligned.items()}
    by_source |= {name: name for name in own.graph.fed}
    pairs |= {name: by_source[it] for name, it in sources.items() if it in by_source}
    order = own.graph.makers
    return {name: pairs[name] for name in sorted(pairs.keys() & order, key=order.__getitem__)}


def _pair_by_name(
    mine: list[_Sketched], theirs: list[_Sketched], reference: Cuttable
) -> dict[str, str]:
    by_name = {alias: it for it in theirs for alias in it.aliases} | {it.name: it for it in theirs}
    own_names, pairs = {alias for it in mine for alias in it.aliases}, {}
    for tensor in mine:
        named = (by_name[alias] for alias in tensor.aliases if alias in by_name)
        if not (other := next((it for it in named if _can_be_same(tensor, it)), None)):
            continue
        # A node keeps its output's name when a later Relu or batch norm is folded into it.
        choices = [other]
        while len(readers := reference.readers[choices[-1].name]) == 1:
            node = reference.nodes[readers[0]]
            name = node.output[0]
            if node.op_type not in _FOLDED_OPS or name in own_names or name not in by_name:
                break
            choices.append(by_name[name])
        alike = [it for it in choices if it.is_signed == tensor.is_signed] or choices
        pairs[tensor.name] = max(alike, key=lambda it: float(it.sketch @ tensor.sketch)).name
    return pairs


def rounding_chain(graph: Cuttable, tensor: str) -> list[str]:
    """Return the tensor, and the tensors that it was before each Q and DQ node."""
    chain = [tensor]
    while (node := graph.maker(chain[-1])) and node.op_type in ROUNDING_OPS:
        chain.append(node.input[0])
    return chain


def _source(graph: Cuttable, tensor: str) -> str:
    return rounding_chain(graph, tensor)[-1]


def _can_be_same(one: _Sketched, other: _Sketched) -> bool:
    """Exporters number their tensors, so two graphs can use one name for different things."""
    is_alike = not one.ops.isdisjoint(other.ops) or one.sketch @ other.sketch > _RELATED
    return one.shape == other.shape and bool(is_alike)


async def _describe(values: Values, doing: str) -> list[_Sketched]:
    graph, tensors = values.graph, []
    for batch in counting(in_batches(_candidates(graph, unsendable_tensors(graph))), doing):
        await values.compute(batch)
        for name in batch:
            array = values.load([name])[name]
            if array.dtype.kind == "f" and array.size:
                chain = rounding_chain(graph, name)
                aliases = dict.fromkeys([*chain, *(_QUANTISER_SUFFIX.sub("", it) for it in chain)])
                ops = _ops_behind(graph, chain[-1])
                seen = array.shape, _sketch(array), bool(array.min() < 0)
                tensors.append(_Sketched(name, tuple(aliases), ops, *seen))
    return tensors


def _candidates(graph: Cuttable, unsendable: Collection[str]) -> list[str]:
    """Return the tensors that can have a partner: no weights, and no half of a quantised node."""
    inner = {name for name in graph.makers if _is_inside_a_quantised_node(graph, name)}
    return [
        name
        for name in graph.makers
        if name in graph.outputs
        or (
            graph.readers[name]
            and not (name in graph.constants or name in unsendable or name in inner)
        )
    ]


def _is_inside_a_quantised_node(graph: Cuttable, tensor: str) -> bool:
    node = graph.nodes[graph.makers[tensor]]
    readers = {graph.nodes[number].op_type for number in graph.readers[tensor]}
    sources = {maker.op_type for name in node.input if (maker := graph.maker(name))}
    is_scale = "DynamicQuantizeLinear" in sources or node.op_type == "DynamicQuantizeLinear"
    is_unscaled = any(op.endswith("Integer") for op in (node.op_type, *sources))
    return (
        readers == {"QuantizeLinear"} or node.op_type == "QuantizeLinear" or is_scale or is_unscaled
    )


def _ops_behind(graph: Cuttable, tensor: str) -> frozenset[str]:
    """Return the operator that gives the tensor, and those that it may have been folded into."""
    ops = []
    while node := graph.maker(tensor):
        ops.append(node.op_type)
        if node.op_type not in _FOLDED_OPS:
            break
        tensor = node.input[0]
    return frozenset(ops)


def _sketch(array: Array) -> Array:
    places = np.random.default_rng(0).integers(array.size, size=_SKETCH_VALUES)
    values = np.nan_to_num(array.reshape(-1)[places].astype(np.float64), posinf=0, neginf=0)
    values = np.clip(values, -1e4, 1e4)  # A mask would outweigh the other values.
    values -= values.mean()
    return np.asarray(values / (np.linalg.norm(values) or 1), np.float32)


def _align(mine: Sequence[_Sketched], theirs: Sequence[_Sketched]) -> dict[str, str]:
    """Pair the two sequences in order, as `diff` does, so that the pairs are most alike."""
    if not (mine and theirs):
        return {}
    sketches = np.stack([it.sketch for it in theirs])
    shapes = np.array([hash(it.shape) for it in theirs])
    signs = np.array([it.is_signed for it in theirs])
    has_op = {op: np.array([op in it.ops for it in theirs]) for one in mine for op in one.ops}
    best, moves = np.zeros(len(theirs) + 1), []
    for tensor in mine:
        same_op = np.any([has_op[op] for op in tensor.ops], axis=0)
        # Nearly equal values count far more than related ones.
        likeness = np.clip(sketches @ tensor.sketch, 0, 1)
        score = (
            0.1 + 0.5 * same_op + 0.5 * (signs == tensor.is_signed) + likeness**2 + likeness**200
        )
        paired = np.where(shapes == hash(tensor.shape), best[:-1] + score, -1)
        above, best = best, np.maximum.accumulate(np.maximum(best, np.append(0, paired)))
        moves.append((np.packbits(best[1:] == paired), np.packbits(best[1:] == above[1:])))
    pairs, row, column = {}, len(mine) - 1, len(theirs) - 1
    while row >= 0 and column >= 0:
        is_pair, skips_mine = (it[column // 8] >> 7 - column % 8 & 1 for it in moves[row])
        if is_pair:
            pairs[mine[row].name] = theirs[column].name
        row, column = row - bool(is_pair or skips_mine), column - bool(is_pair or not skips_mine)
    return pairs
