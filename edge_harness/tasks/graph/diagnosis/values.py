"""The tensors of one graph on one sample. They are computed on request, and kept on disk."""

import tempfile
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ....models.graphs.cutting import Cuttable
from ....sessions.cuts import CutSession
from ....worker.wire.tensors import Tensors

_AT_ONCE = 16


class Values:
    def __init__(self, graph: Cuttable, session: CutSession, inputs: Tensors) -> None:
        self.graph, self._session = graph, session
        self._folder = Path(tempfile.mkdtemp(dir=graph.folder))
        self._files: dict[str, Path] = {}
        self.types: dict[str, np.dtype] = {}
        self.keep(inputs)

    def keep(self, tensors: Tensors) -> None:
        for name, array in tensors.items():
            path = self._files.setdefault(name, self._folder / f"{len(self._files)}.npy")
            np.save(path, array, allow_pickle=False)
            self.types[name] = array.dtype

    def load(self, names: Iterable[str]) -> Tensors:
        """Return tensors that were computed before."""
        return {name: np.load(self._files[name], allow_pickle=False) for name in names}

    async def get(self, names: Sequence[str]) -> Tensors:
        await self.compute(names)
        return self.load(names)

    async def compute(self, names: Iterable[str]) -> None:
        """Compute the missing tensors in one run, from the nearest ones that are known."""
        if missing := [name for name in names if name not in self._files]:
            cone = self.graph.cone(missing, self._files.__contains__)
            inputs = self.load(cone.inputs)
            self.keep(await self._session.run(self.graph.cut(cone, inputs), inputs))


def in_batches(names: Iterable[str]) -> list[list[str]]:
    """Split tensor names into batches that are small enough to hold in memory together."""
    rest = iter(names)
    return list(iter(lambda: list(islice(rest, _AT_ONCE)), []))
