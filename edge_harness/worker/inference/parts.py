"""The classes that a task implements in its workers. They exchange only numpy arrays.

A sample goes through `Processor.prepare`, then `Program.run`, then `Processor.finish`. `prepare`
and `run` may be generators. Each item is then passed on as soon as it is ready, and the next one
is computed only when the caller asks for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..wire.tensors import Array, Tensors

Options = dict[str, Any]
"""The JSON that the task's `options` method read from the model's files."""


def text_to_array(text: str) -> Array:
    return np.frombuffer(text.encode(errors="replace"), np.uint8)


def array_to_text(array: Array) -> str:
    return array.tobytes().decode(errors="replace")


class Processor:
    """The model's pre-processing. It has its own worker, because a route has no transformers."""

    def __init__(self, folder: str, options: Options) -> None:
        self.folder, self.options = folder, options

    def prepare(self, sample: Tensors) -> Tensors | Iterator[Tensors]:
        """Return the program's inputs, or yield them in pieces, such as one for each sentence."""
        raise NotImplementedError

    def finish(self, output: Tensors) -> Tensors:
        """Convert an output of the program. This is called only if the task sets `finishes`."""
        raise NotImplementedError


class LoadedGraph:
    """One of the model's graphs, on the route's device."""

    inputs: Mapping[str, Sequence[int | str]]
    """The shape of each input. A free dimension has a name in place of a size."""
    types: Mapping[str, str]
    """The numpy type of each input."""
    observed_runs = 1
    """The number of first runs that placement is measured on. Raise it if they take other paths."""
    is_static = False
    """Whether the device compiles the graph again for each new shape."""

    def __call__(self, inputs: Tensors) -> Tensors:
        """Run the graph. Inputs that it does not take are left out, and the others get its types.

        A graph with one input takes a single array under any name.
        """
        raise NotImplementedError

    def hold(self, inputs: Tensors) -> None:
        """Keep these inputs on the device for the next calls, in place of those held so far."""
        raise NotImplementedError

    def padded_size(self, name: str, axis: int, size: int, buckets: Sequence[int]) -> int:
        """Return the size to pad an input's axis to. It is `size` if the shape may change."""
        declared = self.inputs[name][axis] if self.inputs[name] else None
        if isinstance(declared, int):
            return declared
        return min((it for it in buckets if it >= size), default=size) if self.is_static else size


class Program:
    """The code around the model's graphs, such as a decoding loop. It needs only numpy."""

    def __init__(self, graphs: Mapping[str, LoadedGraph], options: Options) -> None:
        self.graphs, self.options = graphs, options

    def run(self, inputs: Tensors) -> Tensors | Iterator[Tensors]:
        """Return the output, or yield it in pieces. By default, run the only graph once."""
        (graph,) = self.graphs.values()
        return graph(inputs)


class SourceModel:
    """The float32 source model, used as its own library documents. It is the reference."""

    def __init__(self, folder: str, options: Options) -> None:
        self.folder, self.options = folder, options

    def answer(self, sample: Tensors) -> Tensors:
        """Return the whole answer to a sample, under the names that the tested model uses."""
        raise NotImplementedError


@dataclass
class TorchPart:
    """A part of a checkpoint. It is exported as one graph, or runs as it is on a PyTorch route."""

    module: Any
    """A torch module. It takes the inputs in the order of `example`, and returns a tuple."""
    example: dict[str, Any]
    """A torch tensor for each input."""
    outputs: Sequence[str]
    free_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    """For each input or output, the name of each axis whose size can change."""
