"""A reference's outputs, with the padding and the scores that are needed to compare them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ...models.graphs.graph_file import GraphFile
from ...models.graphs.variants import expose
from ...worker.wire.tensors import Array, Tensors
from ..outputs import OutputCheck, check_outputs
from ..outputs.decisions import Ranking

_PADDING_MASK = re.compile(r"(attention|attn|input)_mask$|^mask$")
_SCORES = "#scores of "


@dataclass(frozen=True)
class Expected:
    outputs: Tensors
    rankings: Mapping[str, Ranking]
    padding: Mapping[str, Array]
    """The padded positions of each output that has some. Their values are never used."""

    @classmethod
    def of(cls, graph: GraphFile, results: Tensors) -> "Expected":
        """Build from the results of running `with_scores(graph)`."""
        outputs = {name: it for name, it in results.items() if not name.startswith(_SCORES)}
        ranked = graph.ranked_outputs.items()
        rankings = {name: Ranking(results[_SCORES + name], axis) for name, (_, axis) in ranked}
        return cls(outputs, rankings, _padding(graph, outputs))

    @classmethod
    def of_tensors(cls, graph: GraphFile, outputs: Iterable[str], tensors: Tensors) -> "Expected":
        """Build from the graph's outputs and the scores behind them, under their own names."""
        scores = {_SCORES + name: tensors[it] for name, (it, _) in graph.ranked_outputs.items()}
        return cls.of(graph, {**{name: tensors[name] for name in outputs}, **scores})

    def scores(self) -> "Expected":
        """Return the scores that the indices were chosen from, as outputs under the same names."""
        scores = {name: it.scores for name, it in self.rankings.items()}
        padding = {
            name: it
            for name, it in self.padding.items()
            if name in scores and scores[name].shape[:2] == it.shape
        }
        return Expected(scores, {}, padding)

    def check(self, seen: Tensors, least_db: float, quantised: bool) -> list[OutputCheck]:
        names = {**seen, **self.outputs}
        return [self.check_one(name, seen, least_db, quantised) for name in names]

    def check_one(self, name: str, seen: Tensors, least_db: float, quantised: bool) -> OutputCheck:
        actual, wanted = ({name: it[name]} if name in it else {} for it in (seen, self.outputs))
        if name in self.padding and name in seen and seen[name].shape == wanted[name].shape:
            is_padding = self.padding[name]
            if name in self.rankings:  # The indices must stay aligned with their scores.
                actual = {name: seen[name].copy()}
                actual[name][is_padding] = wanted[name][is_padding]
            else:
                actual, wanted = ({name: it[name][~is_padding]} for it in (actual, wanted))
        return check_outputs(actual, wanted, least_db, self.rankings, quantised)[0]


def with_scores(graph: GraphFile) -> GraphFile:
    """Return the graph with extra outputs: the scores that its indices are chosen from."""
    if not graph.ranked_outputs:
        return graph
    model = graph.read()
    for name, (scores, _) in graph.ranked_outputs.items():
        expose(model, scores, _SCORES + name)
    return graph.with_model(model)


def _padding(graph: GraphFile, outputs: Tensors) -> dict[str, Array]:
    masks = {
        name: mask
        for name, mask in graph.inputs.items()
        if _PADDING_MASK.search(name) and mask.ndim == 2 and set(np.unique(mask)) == {0, 1}
    }
    padding = {}
    for name, output in outputs.items():
        fitting = [it for it in masks if _has_positions_of(graph, name, output.shape, it)]
        if fitting:  # If several masks fit, a position is padding only if all of them are 0.
            padding[name] = np.all([masks[it] == 0 for it in fitting], axis=0)
    return padding


def _has_positions_of(graph: GraphFile, output: str, shape: tuple[int, ...], mask: str) -> bool:
    if shape[:2] != graph.shapes[mask]:
        return False
    # A pooled output can be as wide as the text is long, so the declared dimensions decide.
    of_output, of_mask = (graph.declared_shapes.get(it, [])[1:2] for it in (output, mask))
    is_named_alike = of_output == of_mask and any(isinstance(it, str) and it for it in of_output)
    return len(shape) > 2 or is_named_alike
