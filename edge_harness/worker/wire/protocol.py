"""Frames on the link: two magic bytes, a length and a JSON object. No I/O happens here."""

import json
import struct
from dataclasses import is_dataclass
from typing import Any, get_type_hints

Message = dict[str, Any]

VERSION = 1
MAX_FRAME_BYTES = 32 << 20

# A stream may have this many chunks unacknowledged, of this many tokens: well under 1 MiB.
STREAM_WINDOW_CHUNKS = 64
MAX_CHUNK_TOKENS = 64

_MAGIC = b"\xed\x6e"
_PREFIX = struct.Struct("<2sI")

# A dataclass is written as an object of its fields.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=vars).encode


class ProtocolError(Exception):
    """The other side sent something that is not a frame of this protocol."""


def from_json(kind: Any, value: Any) -> Any:
    """Build a dataclass from decoded JSON, and likewise each field whose type is a dataclass."""
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return value
    types = get_type_hints(kind)
    return kind(**{name: from_json(types.get(name), each) for name, each in value.items()})


def encode(message: object) -> bytes:
    body = to_json(message).encode()
    if len(body) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame of {len(body):,} bytes, over {MAX_FRAME_BYTES:,}")
    return _PREFIX.pack(_MAGIC, len(body)) + body


class FrameReader:
    """DeviceLocks bytes, however they were split, back into messages."""

    def __init__(self, limit: int = MAX_FRAME_BYTES) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take_raw(self, most: int) -> bytes:
        """Bytes that came after the last message and are not a frame: a tensor's."""
        raw = bytes(self._buffer[:most])
        del self._buffer[:most]
        return raw

    def next_message(self) -> Message | None:
        """The next whole message, or None until more bytes arrive."""
        if len(self._buffer) < _PREFIX.size:
            return None
        magic, length = _PREFIX.unpack_from(self._buffer)
        if magic != _MAGIC:
            raise ProtocolError(f"bytes that start no frame ({bytes(self._buffer[:16])!r})")
        if length > self.limit:
            raise ProtocolError(f"a frame of {length:,} bytes, over {self.limit:,}")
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
