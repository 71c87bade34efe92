"""Send tensors over a blocking socket, or through shared memory if both processes can map it.

The controller and the worker both use this module. A frame lists the tensors. The tensor data
follows the frame, or is in shared memory. Nothing is pickled.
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
    """The part of shared memory for one direction. Array views are cached for the last layout."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self._layout: Layout | None = None
        self._views: Tensors | None = None

    def views(self, layout: Layout) -> Tensors | None:
        """Return array views of the region for `layout`, or None if the tensors do not fit."""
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
        """Map the file as shared memory. Requests use the part before `split`, replies the rest."""
        with path.open("r+b") as file:
            self._mapping = mmap.mmap(file.fileno(), 0)
        memory = memoryview(self._mapping)
        parts = _Region(memory[:split]), _Region(memory[split:])
        self._outgoing, self._incoming = parts if sends_first_part else parts[::-1]

    def unshare(self) -> None:
        self._outgoing = self._incoming = None
        if self._mapping:
            # If views still exist, the mapping closes with the last view.
            with contextlib.suppress(BufferError):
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
        if views is None:
            for array in tensors.values():
                self.socket.sendall(_bytes_of(np.ascontiguousarray(array)))

    def receive(self) -> tuple[Tensors, Message]:
        """Return the next tensors and their message.

        If the message says "shared", the tensors are views that the next message overwrites.
        """
        while (message := self._frames.next_message()) is None:
            if not (data := self.socket.recv(4096)):
                raise ConnectionResetError("the connection was closed")
            self._frames.feed(data)
        try:
            layout = message["tensors"]
            if not message["shared"]:
                return self._read(layout), message
            if self._incoming and (views := self._incoming.views(layout)) is not None:
                return views, message
        except (LookupError, TypeError, ValueError, MemoryError) as error:
            raise ProtocolError(f"an invalid list of tensors ({error!r})") from None
        raise ProtocolError("tensors that do not fit in the shared buffer")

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
                    raise ConnectionResetError("the connection was closed")
                rest = rest[count:]
        return tensors


def _sizes(layout: Layout) -> list[int]:
    for _, dtype, shape in layout:
        if np.dtype(dtype).kind not in "biufc" or min(shape, default=0) < 0:
            raise ProtocolError("a tensor with a non-numeric type or a negative dimension")
    return [np.dtype(dtype).itemsize * math.prod(shape) for _, dtype, shape in layout]


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
