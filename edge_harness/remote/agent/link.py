"""Calls in both directions over one pair of pipes. Both ends of an SSH connection use this."""

from __future__ import annotations

import itertools
import json
import math
import struct
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any, Callable, Mapping

GREETING = b"edge-harness agent"
"""The agent's first line. A login script may print other lines before it."""

_SIZES = struct.Struct(">II")
_MAX_PART_BYTES = 1 << 30
_PINGS_PER_TIMEOUT = 12


class LinkLost(Exception):
    """The connection closed, or the other end was silent for too long."""


class CallFailed(Exception):
    """The other end's handler raised an error. The message is that error's."""


def start_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class AgentLink:
    """One end of the connection. A frame is a JSON object, and then any bytes of its `data`."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes], silence_s: float) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {"ping": lambda: None}
        self.lost = threading.Event()
        self._reader, self._writer, self._silence_s = reader, writer, silence_s
        self._writing = threading.Lock()
        self._ids = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._heard_at = time.monotonic()

    def start(self, handlers: Mapping[str, Callable[..., Any]]) -> None:
        self.handlers.update(handlers)
        for job in (self._receive, self._keep_pinging, self._watch_for_silence):
            start_thread(job)

    def call(self, op: str, **arguments: Any) -> Any:
        """Return the result of the other end's handler, which runs in its own thread."""
        call_id = next(self._ids)
        answer = self._waiting[call_id] = Future()
        if self.lost.is_set():
            raise LinkLost
        self._send({"op": op, "id": call_id}, arguments)
        return answer.result()

    def notify(self, op: str, **arguments: Any) -> None:
        """Run a handler without waiting for it. Such handlers run in the order of sending."""
        self._send({"op": op}, arguments)

    def close(self) -> None:
        self.lost.set()
        with suppress(KeyError):
            while True:
                self._waiting.popitem()[1].set_exception(LinkLost())

    def _send(self, header: dict[str, Any], values: dict[str, Any]) -> None:
        data = values.pop("data", None)
        text = json.dumps({**header, "values": values, "has_data": data is not None}).encode()
        try:
            with self._writing:
                self._writer.write(_SIZES.pack(len(text), len(data or b"")) + text)
                self._writer.write(data or b"")
                self._writer.flush()
        except (OSError, ValueError):
            self.close()

    def _receive(self) -> None:
        try:
            with suppress(OSError, ValueError, LookupError):
                while not self.lost.is_set():
                    text, data = map(self._read, _SIZES.unpack(self._read(_SIZES.size)))
                    frame = json.loads(text)
                    self._heard_at = math.inf  # A handler may wait for a paused terminal.
                    values = {**frame["values"], **({"data": data} if frame["has_data"] else {})}
                    self._dispatch(frame, values)
                    self._heard_at = time.monotonic()
        finally:
            self.close()

    def _read(self, size: int) -> bytes:
        if size > _MAX_PART_BYTES or len(data := self._reader.read(size)) < size:
            raise ConnectionError
        return data

    def _dispatch(self, frame: dict[str, Any], values: dict[str, Any]) -> None:
        if "id" not in frame:
            self.handlers[frame["op"]](**values)
        elif "op" in frame:
            start_thread(self._answer, frame["op"], frame["id"], values)
        elif "error" in values:
            self._waiting.pop(frame["id"]).set_exception(CallFailed(values["error"]))
        else:
            self._waiting.pop(frame["id"]).set_result(values.get("data", values.get("result")))

    def _answer(self, op: str, call_id: int, arguments: dict[str, Any]) -> None:
        try:
            result = self.handlers[op](**arguments)
            reply = {"data" if isinstance(result, bytes) else "result": result}
        except Exception as error:
            reply = {"error": str(error) or repr(error)}
        self._send({"id": call_id}, reply)

    def _keep_pinging(self) -> None:
        while not self.lost.wait(self._silence_s / _PINGS_PER_TIMEOUT):
            self.notify("ping")

    def _watch_for_silence(self) -> None:
        """Notice a pulled cable, which TCP reports only after many minutes."""
        while not self.lost.wait(self._silence_s / _PINGS_PER_TIMEOUT):
            if time.monotonic() - self._heard_at > self._silence_s:
                self.close()
