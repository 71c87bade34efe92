"""A tensor of a quantised model, and the error that its format allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ...worker.stored_tensors import Floats

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# A step is a block's largest source weight over 2^(bits - 1). Rounding to the nearest value gives a
# root-mean-square error of 0.29 steps. docs/quantisation.md has the errors of real quantisers.
MOST_BLOCK_STEPS, MOST_TENSOR_STEPS = 1.5, 0.75
# Below 4 bits, even a tensor of zeros is within those limits.
MOST_RELATIVE_ERROR = 0.9
# An importance matrix gives up a block's other weights for one that matters. They keep their order.
LEAST_CORRELATION = 0.5
# Scales are stored in float16, so smaller differences are lost.
_LEAST_STEP = 2.0**-14


class CannotMap(Exception):
    """The model's tensors cannot be matched with the source's. The message says why."""


@dataclass(frozen=True)
class TensorFormat:
    name: str
    bits: float
    block: int | None
    """How many values of a row share a scale. None for a floating-point type."""
    is_weighted: bool = False
    """Whether an importance matrix chose the scales."""

    @classmethod
    def of_floats(cls, name: str) -> "TensorFormat":
        return cls(name, 8, None)  # Any float type may have passed through bfloat16.


@dataclass(frozen=True)
class DequantisedTensor:
    name: str
    """The name in the quantised file."""
    format: TensorFormat
    shape: tuple[int, ...]
    read: Callable[[slice], Floats]
    """Return a range of rows, laid out as in the source checkpoint."""

    def rows(self, start: int, count: int) -> "DequantisedTensor":
        """Return one part of a tensor that packs several of the source's."""

        def read(rows: slice) -> Floats:
            return self.read(slice(start + rows.start, start + rows.stop))

        return replace(self, shape=(min(count, self.shape[0] - start), *self.shape[1:]), read=read)

    def minus_one(self) -> "DequantisedTensor":
        """Undo what converters add to Gemma's norms."""
        return replace(self, read=lambda rows: self.read(rows) - 1)


class TensorMap(Protocol):
    """The tensors of one quantised model, under the source checkpoint's names."""

    def find(self, name: str) -> list[DequantisedTensor]:
        """Return the tensors whose rows make up the source's tensor. The list may be empty."""

    def weight_names(self) -> set[str]:
        """Return the names in the file of the weights that the source must also have."""


@dataclass
class TensorError:
    """The difference between a dequantised tensor and the source's, added up row by row."""

    tensor: DequantisedTensor
    worst_block_steps: float = 0
    _error: float = 0
    _steps: float = 0
    _weights: float = 0

    def add(self, values: Floats, source: Floats) -> None:
        kind, width = self.tensor.format, source.shape[-1]
        starts = np.arange(0, width, kind.block or width)
        largest = np.maximum.reduceat(np.abs(source), starts, axis=-1)
        if source.ndim == 1:  # A norm may be rounded after 1 is added to it.
            largest = np.maximum(largest, 1)
        steps = np.square(np.maximum(largest / 2 ** (kind.bits - 1), _LEAST_STEP), dtype=float)
        steps *= np.diff(starts, append=width)
        errors = np.add.reduceat(np.square(values - source), starts, axis=-1)
        blocks = np.sqrt(errors / steps)
        if kind.is_weighted:
            is_alike = _correlations(values, source, len(starts)) > LEAST_CORRELATION
            blocks[is_alike & (blocks > MOST_BLOCK_STEPS)] = 0
        worst = blocks.max()
        self.worst_block_steps = float(np.maximum(self.worst_block_steps, worst))  # Keeps a NaN.
        self._error += float(errors.sum(dtype=float))
        self._steps += float(steps.sum())
        self._weights += float(np.square(source).sum(dtype=float))

    @property
    def steps(self) -> float:
        return float(np.sqrt(self._error / self._steps))

    def excess(self) -> str | None:
        """Describe the limit that the error exceeds, or return None."""
        start = f"{self.tensor.name} ({self.tensor.format.name})"
        if not np.isfinite(self._error):
            return f"{start} has values that are not finite"
        if self.steps > MOST_TENSOR_STEPS:
            return f"{start} is off by {self.steps:.3g} steps, over {MOST_TENSOR_STEPS}"
        if (worst := self.worst_block_steps) > MOST_BLOCK_STEPS:
            return f"{start} has a block that is off by {worst:.3g} steps, over {MOST_BLOCK_STEPS}"
        if self.tensor.format.block and 0 < self._weights * MOST_RELATIVE_ERROR**2 < self._error:
            return f"{start} has an error as large as its weights"
        return None


def _correlations(values: Floats, source: Floats, blocks: int) -> Floats:
    """Return each block's correlation with the source's. It is NaN for a constant block."""
    split = (each.reshape(len(each), blocks, -1) for each in (values, source))
    own, wanted = ((it - it.mean(-1, keepdims=True)) / it.std(-1, keepdims=True) for it in split)
    return np.asarray((own * wanted).mean(-1))
