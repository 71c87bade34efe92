"""Encode and decode frames: two magic bytes, a length and a JSON object. There is no I/O here."""

import json
import struct
from dataclasses import is_dataclass
from typing import Any, get_type_hints

Message = dict[str, Any]

VERSION = 1
MAX_FRAME_BYTES = 32 << 20

# Limits on a stream's unacknowledged chunks and on a chunk's tokens. Together they keep the
# buffered data well under 1 MiB.
STREAM_WINDOW_CHUNKS = 64
MAX_CHUNK_TOKENS = 64

_MAGIC = b"\xed\x6e"
_PREFIX = struct.Struct("<2sI")

# A dataclass is written as an object of its fields.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=vars).encode


class ProtocolError(Exception):
    """The other process sent data that breaks the protocol."""


def from_json(kind: Any, value: Any) -> Any:
    """Build a dataclass from decoded JSON, including fields that are dataclasses."""
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return value
    types = get_type_hints(kind)
    return kind(**{name: from_json(types.get(name), each) for name, each in value.items()})


def encode(message: object) -> bytes:
    body = to_json(message).encode()
    if len(body) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame of {len(body):,} bytes (the limit is {MAX_FRAME_BYTES:,})")
    return _PREFIX.pack(_MAGIC, len(body)) + body


class FrameReader:
    """A parser that rebuilds messages from bytes that arrive in pieces of any size."""

    def __init__(self, limit: int = MAX_FRAME_BYTES) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take_raw(self, max_bytes: int) -> bytes:
        """Remove and return up to `max_bytes` of the tensor data after the last message."""
        raw = bytes(self._buffer[:max_bytes])
        del self._buffer[:max_bytes]
        return raw

    def next_message(self) -> Message | None:
        """Return the next complete message, or None if more bytes are needed."""
        if len(self._buffer) < _PREFIX.size:
            return None
        magic, length = _PREFIX.unpack_from(self._buffer)
        if magic != _MAGIC:
            raise ProtocolError(f"data that is not a frame ({bytes(self._buffer[:16])!r})")
        if length > self.limit:
            raise ProtocolError(f"a frame of {length:,} bytes (the limit is {self.limit:,})")
        end = _PREFIX.size + length
        if len(self._buffer) < end:
            return None
        body = self._buffer[_PREFIX.size : end]
        del self._buffer[:end]
        try:
            message = json.loads(body.decode())
        except (ValueError, RecursionError) as error:
            raise ProtocolError(f"a frame that is not JSON ({error})") from None
        if not isinstance(message, dict):
            raise ProtocolError("a frame that is not a JSON object")
        return message
