"""Parse the header of a GGUF file from its first bytes, with the `gguf` library's type tables.

The library's own reader needs the whole file on disk, takes seconds for a vocabulary, and trusts
every count in the file.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from .names import MAGIC

_MAX_HEADER_BYTES = 64 << 20  # The largest vocabularies take about 15 MiB.
_MAX_ENTRIES, _MAX_ITEMS, _MAX_DIMENSIONS = 1 << 16, 1 << 21, 4
_LONGEST_LIST = 4096  # Longer lists belong to the vocabulary.
_VERSIONS = (2, 3)
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")


class BadHeader(ValueError):
    """The file is not a usable GGUF file. The message completes a sentence about the file."""


@dataclass(frozen=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]
    """In NumPy's order: a matrix is (outputs, inputs)."""
    type: str
    """The name of its `gguf.GGMLQuantizationType`, such as Q4_K."""
    file: str
    offset: int
    """Where its data starts, in bytes from the start of the file."""
    stored_bytes: int

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def layer(self) -> int | None:
        prefix, number, *_ = *self.name.split("."), ""
        return int(number) if prefix == "blk" and number.isdecimal() else None


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    """The entries. A list of texts or a long list is replaced by a `range` of its length."""
    tensors: list[GgufTensor]


def parse_header(chunks: Iterator[bytes], file: str, size: int) -> GgufHeader:
    """Read as many `chunks` as the header takes. Raise BadHeader if it does not fit `size`."""
    cursor = _Cursor(chunks, size)
    if size < len(MAGIC) or cursor.take(len(MAGIC)) != MAGIC:
        raise BadHeader("is not a GGUF file" if size else "is empty")
    if (version := cursor.number(_UINT32)) not in _VERSIONS:
        what = "is big-endian" if version >> 24 in _VERSIONS else f"has GGUF version {version}"
        raise BadHeader(f"{what}, which is not supported")
    tensor_count, entries = (cursor.count(it, _MAX_ENTRIES) for it in ("tensors", "entries"))
    metadata = {cursor.text(): cursor.value(cursor.number(_UINT32)) for _ in range(entries)}
    listed = [cursor.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
        raise BadHeader("is damaged: its alignment is not a power of two")
    start = cursor.position + -cursor.position % alignment
    tensors = [
        GgufTensor(name, shape, kind.name, file, start + offset, _stored_bytes(name, shape, kind))
        for name, shape, kind, offset in listed
    ]
    if (end := max((it.offset + it.stored_bytes for it in tensors), default=0)) > size:
        raise BadHeader(f"is truncated: it has {size:,} of {end:,} bytes")
    return GgufHeader(metadata, tensors)


def _stored_bytes(name: str, shape: tuple[int, ...], kind: gguf.GGMLQuantizationType) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if shape and shape[-1] % block_values:
        raise BadHeader(f"is damaged: the rows of {name!r:.80} are not whole {kind.name} blocks")
    return math.prod(shape) // block_values * block_bytes


class _Cursor:
    """A position in the file. It refuses a length before it reads or allocates that much."""

    def __init__(self, chunks: Iterator[bytes], size: int) -> None:
        self._chunks, self._size, self._data = chunks, size, bytearray()
        self.position = 0

    def skip(self, length: int) -> int:
        """Move past `length` bytes, and return where they start."""
        start, self.position = self.position, self.position + length
        while self.position > len(self._data):
            if self.position > _MAX_HEADER_BYTES:
                raise BadHeader(f"is damaged: its header claims {self.position:,} bytes or more")
            if self.position > self._size or not (chunk := next(self._chunks, b"")):
                raise BadHeader(f"is truncated: it ends inside its header, at {self._size:,} bytes")
            self._data += chunk
        return start

    def take(self, length: int) -> bytes:
        return bytes(self._data[self.skip(length) : self.position])

    def number(self, layout: struct.Struct) -> int:
        return int(layout.unpack_from(self._data, self.skip(layout.size))[0])

    def count(self, what: str, most: int) -> int:
        if (count := self.number(_UINT64)) > most:
            raise BadHeader(f"is damaged: its header claims {count:,} {what}")
        return count

    def text(self) -> str:
        return self.take(self.number(_UINT64)).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == gguf.GGUFValueType.STRING:
            return self.text()
        if kind != gguf.GGUFValueType.ARRAY:
            return self._numbers(kind, 1).item()
        kind, count = self.number(_UINT32), self.count("items in a list", _MAX_ITEMS)
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                self.skip(self.number(_UINT64))
            return range(count)
        numbers = self._numbers(kind, count)
        return numbers.tolist() if count <= _LONGEST_LIST else range(count)

    def tensor(self) -> tuple[str, tuple[int, ...], gguf.GGMLQuantizationType, int]:
        name = self.text()
        if (dimensions := self.number(_UINT32)) > _MAX_DIMENSIONS:
            raise BadHeader(f"is damaged: {name!r:.80} has {dimensions:,} dimensions")
        shape = tuple(reversed([self.number(_UINT64) for _ in range(dimensions)]))
        if (kind := self.number(_UINT32)) not in gguf.GGML_QUANT_SIZES:
            raise BadHeader(f"stores {name!r:.80} in the unknown type {kind}")
        return name, shape, gguf.GGMLQuantizationType(kind), self.number(_UINT64)

    def _numbers(self, kind: Any, count: int) -> np.ndarray:
        if kind not in gguf.GGUFReader.gguf_scalar_to_np:
            raise BadHeader(f"is damaged: its header has a value of the unknown type {kind}")
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind]).newbyteorder("<")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)
