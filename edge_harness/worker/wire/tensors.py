"""Tensors over a blocking socket, or through shared memory where both sides see the same.

Both ends of the link use this. A frame lists the tensors; their bytes follow it or lie in the
mapping. Nothing is pickled.
"""

import contextlib
import math
import mmap
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from .protocol import FrameReader, Message, ProtocolError, encode

Array = npt.NDArray[Any]
Tensors = dict[str, Array]
Layout = list[list[Any]]
"""Each tensor's name, type and shape."""

_ALIGNMENT = 64
_MAX_BYTES = 64 << 30


def packed_size(tensors: Mapping[str, Array]) -> int:
    return sum(_aligned(array.nbytes) for array in tensors.values())


class _Region:
    """One direction's part of the mapping. Its views are made once for each layout."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self._layout: Layout | None = None
        self._views: Tensors | None = None

    def views(self, layout: Layout) -> Tensors | None:
        """None if the tensors do not fit."""
        if layout != self._layout:
            self._layout, self._views = layout, None
            if sum(map(_aligned, _sizes(layout))) <= len(self.memory):
                self._views, offset = {}, 0
                for name, dtype, shape in layout:
                    view = self._views[name] = np.ndarray(shape, dtype, self.memory, offset)
                    offset += _aligned(view.nbytes)
        return self._views


class TensorChannel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._frames = FrameReader()
        self._mapping: mmap.mmap | None = None
        self._outgoing: _Region | None = None
        self._incoming: _Region | None = None

    @property
    def is_shared(self) -> bool:
        return self._outgoing is not None

    def share(self, path: Path, split: int, sends_first_part: bool) -> None:
        """Map the file. Requests use it up to `split`, and replies the rest."""
        with path.open("r+b") as file:
            self._mapping = mmap.mmap(file.fileno(), 0)
        memory = memoryview(self._mapping)
        parts = _Region(memory[:split]), _Region(memory[split:])
        self._outgoing, self._incoming = parts if sends_first_part else parts[::-1]

    def unshare(self) -> None:
        self._outgoing = self._incoming = None
        if self._mapping:
            with contextlib.suppress(BufferError):  # Then it goes with its last view.
                self._mapping.close()
        self._mapping = None

    def send(self, tensors: Mapping[str, Array], message: Message) -> None:
        layout = [[name, array.dtype.str, list(array.shape)] for name, array in tensors.items()]
        views = self._outgoing.views(layout) if self._outgoing else None
        frame = encode({**message, "tensors": layout, "shared": views is not None})
        if views is not None:
            for name, array in tensors.items():
                views[name][...] = array
            self.socket.sendall(frame)
        else:
            self.socket.sendall(frame)
            for array in tensors.values():
                self.socket.sendall(_bytes_of(np.ascontiguousarray(array)))

    def receive(self) -> tuple[Tensors, Message]:
        """Where the message is "shared", the tensors are views that the next one overwrites."""
        while (message := self._frames.next_message()) is None:
            if not (data := self.socket.recv(4096)):
                raise ConnectionResetError("the link closed")
            self._frames.feed(data)
        try:
            layout = message["tensors"]
            if not message["shared"]:
                return self._read(layout), message
            if self._incoming and (views := self._incoming.views(layout)) is not None:
                return views, message
        except (LookupError, TypeError, ValueError, MemoryError) as error:
            raise ProtocolError(f"a bad list of tensors ({error!r})") from None
        raise ProtocolError("tensors beyond the shared buffer")

    def _read(self, layout: Layout) -> Tensors:
        if sum(_sizes(layout)) > _MAX_BYTES:
            raise ProtocolError(f"tensors of more than {_MAX_BYTES >> 30} GiB")
        tensors = {name: np.empty(shape, dtype) for name, dtype, shape in layout}
        for array in tensors.values():
            rest = _bytes_of(array)
            early = self._frames.take_raw(len(rest))
            rest[: len(early)] = early
            rest = rest[len(early) :]
            while rest:
                if not (count := self.socket.recv_into(rest)):
                    raise ConnectionResetError("the link closed")
                rest = rest[count:]
        return tensors


def _sizes(layout: Layout) -> list[int]:
    if any(
        np.dtype(dtype).kind not in "biufc" or min(shape, default=0) < 0
        for _, dtype, shape in layout
    ):
        raise ProtocolError("a tensor that does not hold numbers")
    return [np.dtype(dtype).itemsize * math.prod(shape) for _, dtype, shape in layout]


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
