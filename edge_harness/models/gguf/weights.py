"""A GGUF model as its headers describe it. The reader is in reading.py, which imports more."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..architecture import Architecture

if TYPE_CHECKING:
    from .header import GgufTensor


@dataclass(frozen=True)
class GgufWeights:
    family: str
    """llama.cpp's name for the architecture, such as "llama"."""
    architecture: Architecture
    dtype: str
    """The file's quantisation, such as "q4_k_m". Each tensor has a type of its own."""
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, "GgufTensor"] = field(repr=False)
    """The tensors of all parts, by name."""
    attention_layers: tuple[int, ...] = field(repr=False)
    """The number of the layer that each item of `architecture.attention` belongs to."""

    float_type = "float16"

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.stored_bytes for tensor in self.tensors.values())

    def bytes_as(self, dtype: str) -> int:
        """Return the size of the weights. They are never converted to another type."""
        return self.stored_bytes

    def end_of_text(self) -> list[int]:
        """Return the ids that the header names as the end of a text, a turn or a message."""
        ids = (self.metadata.get(f"tokenizer.ggml.{it}_token_id") for it in ("eos", "eot", "eom"))
        return [each for each in ids if type(each) is int]
