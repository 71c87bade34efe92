"""Read an ONNX file's structure quickly, skipping the bytes of its large weights."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from .onnx_file import read_graph

_LARGE_BYTES = 1 << 16
_GRAPH, _INITIALIZER = 7, 5  # Field numbers in onnx.proto.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def read_outline(path: Path) -> onnx.ModelProto:
    """Return the model in an ONNX file, without the data of its large initializers."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            kept = _without_weights(data, 0, len(data), (_GRAPH, _INITIALIZER))
        if (model := onnx.ModelProto.FromString(kept)).graph.output:
            return model
    except (OSError, ValueError, LookupError, DecodeError):
        pass
    return read_graph(path)  # Reading the complete file raises a clearer error.


def _without_weights(data: mmap.mmap, start: int, end: int, path: tuple[int, ...]) -> bytes:
    """Return a protobuf message without the large fields of the nested messages at `path`."""
    kept = []
    for key, field_start, body, field_end in _fields(data, start, end):
        if field_end - body < _LARGE_BYTES or (path and key >> 3 != path[0]):
            kept.append(data[field_start:field_end])
        elif path:
            inner = _without_weights(data, body, field_end, path[1:])
            kept += [_encode(key), _encode(len(inner)), inner]
    return b"".join(kept)


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each protobuf field's key and the offsets of its start, its body and its end."""
    while (start := at) < end:
        key, body = _decode(data, start)
        if key & 7 == _VARINT:
            at = _decode(data, body)[1]
        elif key & 7 == _DELIMITED:
            length, body = _decode(data, body)
            at = body + length
        else:
            at = body + _FIXED_BYTES[key & 7]
        if at > end or key < 8:
            raise ValueError("incomplete protobuf field")
        yield key, start, body, at


def _decode(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("not a varint")


def _encode(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode(value >> 7)
