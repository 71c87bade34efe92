"""Find and dequantise the tensors of a GGUF model."""

import re

import gguf
import numpy as np

from ...worker.stored_tensors import Floats
from ..files import ModelFiles
from ..gguf.header import GgufTensor
from ..gguf.weights import GgufWeights
from .tensors import CannotMap, DequantisedTensor, TensorFormat

# llama.cpp's converter changes these families' weights only in the ways that this module undoes.
_INTERLEAVED, _GEMMA = ("llama", "smollm3"), ("gemma", "gemma2", "gemma3")
_FAMILIES = ("phi3", "qwen2", "qwen3", *_INTERLEAVED, *_GEMMA)
_BITS = re.compile(r"(?:Q|FP)(\d)")


class GgufTensors:
    def __init__(self, files: ModelFiles, weights: GgufWeights) -> None:
        if (family := weights.family) not in _FAMILIES:
            raise CannotMap(f"the harness does not know how GGUF stores {family}'s tensors")
        self._files, self._weights = files, weights
        known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(known[family], weights.architecture.layers)
        self._is_weighted = any(key.startswith("quantize.imatrix.") for key in weights.metadata)

    def weight_names(self) -> set[str]:
        return {name for name in self._weights.tensors if not name.startswith("rope_")}

    def find(self, name: str) -> list[DequantisedTensor]:
        own_name = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        if not (stored := self._weights.tensors.get(own_name or "")):
            return self._absent_bias(own_name or "")
        family, order = self._weights.family, np.arange(stored.shape[0])
        if family in _INTERLEAVED and re.search(r"\.attn_[qk]\.", stored.name):
            # llama.cpp rotates neighbouring rows of a head, and transformers rotates its halves.
            pairs = self._weights.architecture.head_dim // 2
            order = order.reshape(-1, pairs, 2).swapaxes(1, 2).ravel()
        kind = _format(stored, self._is_weighted)
        tensor = DequantisedTensor(
            stored.name, kind, stored.shape, lambda rows: self._read(stored, order[rows])
        )
        return [tensor.minus_one() if family in _GEMMA and name.endswith("norm.weight") else tensor]

    def _absent_bias(self, name: str) -> list[DequantisedTensor]:
        """Return zeros for a bias that the file lacks, because llama.cpp runs without it."""
        if not (matrix := self._weights.tensors.get(f"{name.removesuffix('.bias')}.weight")):
            return []
        zeros = np.zeros(matrix.shape[0], np.float32)
        kind = TensorFormat.of_floats("missing")
        return [DequantisedTensor(name, kind, zeros.shape, lambda rows: zeros[rows])]

    def _read(self, stored: GgufTensor, rows: np.ndarray) -> Floats:
        path, kind = self._files.path(stored.file), gguf.GGMLQuantizationType[stored.type]
        data = np.memmap(path, np.uint8, "r", stored.offset, stored.stored_bytes)
        try:
            values = gguf.dequantize(np.asarray(data.reshape(stored.shape[0], -1)[rows]), kind)
        except NotImplementedError:
            raise CannotMap(f"the gguf library cannot dequantise {stored.type}") from None
        return values.reshape(len(rows), *stored.shape[1:])


def _format(stored: GgufTensor, is_weighted: bool) -> TensorFormat:
    if not (bits := _BITS.search(stored.type)):
        return TensorFormat.of_floats(stored.type)
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored.type]]
    # The values of a 4-bit float are twice as far apart at the top of their range.
    return TensorFormat(stored.type, int(bits[1]) - ("FP" in stored.type), block, is_weighted)
