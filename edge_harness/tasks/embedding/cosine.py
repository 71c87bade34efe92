"""Score embeddings by their cosine with the reference's, and by the neighbours that they keep."""

import random

import numpy as np

from ...worker.wire.tensors import Array, Tensors
from ..inference.accuracy import Better, Grade, Grader
from ..inference.data import Sample

_NEIGHBOURS = 10
_MOST_KEPT = 1000


class CosineGrader(Grader):
    score_name, min_accuracy = "mean cosine", 0.98
    tolerance, unseen_loss = 1e-3, 0.25

    def __init__(self) -> None:
        self._count, self._total = 0, 0.0
        self._kept: list[tuple[Array, Array]] = []
        self._random = random.Random(0)

    async def grade(self, sample: Sample, answer: Tensors, expected: Tensors) -> Grade:
        ours, theirs = _unit(answer["embedding"]), _unit(expected["embedding"])
        cosine = min(1, float(ours @ theirs)) if ours.shape == theirs.shape else 0
        self._count += 1
        self._total += cosine
        # Reservoir sampling: every text is equally likely to be among those that are kept.
        if len(self._kept) < _MOST_KEPT:
            self._kept.append((ours, theirs))
        elif (place := self._random.randrange(self._count)) < _MOST_KEPT:
            self._kept[place] = ours, theirs
        return Grade(cosine)

    def metrics(self) -> dict[str, tuple[float, Better]]:
        values = {"cosine": self._total / self._count}
        if len(self._kept) > _NEIGHBOURS + 1:  # Otherwise every text is a neighbour.
            ours, theirs = (_neighbours(np.stack(it)) for it in zip(*self._kept, strict=True))
            values["recall_at_10"] = float((ours[:, :, None] == theirs[:, None]).any(1).mean())
        return {name: (value, "higher") for name, value in values.items()}


def _unit(vector: Array) -> Array:
    """Return the vector at length 1, or zeros if it has no direction."""
    length = np.linalg.norm(vector)
    return vector / length if 0 < length < np.inf else np.zeros_like(vector)


def _neighbours(vectors: Array) -> Array:
    # Rounding makes equal texts tie exactly, and a stable sort then orders them alike.
    distances = np.round(-(vectors @ vectors.T), 5)
    np.fill_diagonal(distances, np.inf)
    return np.argsort(distances, kind="stable")[:, :_NEIGHBOURS]
