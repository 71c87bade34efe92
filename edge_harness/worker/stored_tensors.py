"""Read single tensors, or some of their rows, from a safetensors checkpoint.

The safetensors library needs PyTorch for bfloat16, and maps a whole file, which can be larger than
the memory of the host.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, rows: slice = slice(None)) -> Floats:
        """Return the rows in float32."""
        mapped: Any = np.memmap(self.path, _TYPES[self.dtype], "r", self.offset, self.shape or (1,))
        if self.dtype != "BF16":
            return np.array(mapped[rows], np.float32)
        widened = np.array(mapped[rows], np.uint32)
        widened <<= 16
        return widened.view(np.float32)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Return the checkpoint's floating-point tensors by name. Only the headers are read."""
    files = ["model.safetensors"]
    if not (folder / files[0]).is_file():
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        files = sorted(set(index["weight_map"].values()))
    tensors = {}
    for path in map(folder.joinpath, files):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        for name, entry in header.items():
            if entry and entry.get("dtype") in _TYPES and name != "__metadata__":
                offset = 8 + length + entry["data_offsets"][0]
                tensors[name] = StoredTensor(path, offset, entry["dtype"], tuple(entry["shape"]))
    return tensors
