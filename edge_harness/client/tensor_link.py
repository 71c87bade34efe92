"""The controller's end of a worker's tensor link, and the buffer that the two may share."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ..config.settings import dashed
from ..errors import BadInput, HarnessError, WorkerError
from ..worker.wire.calls import Share, Unshare
from ..worker.wire.protocol import Message, ProtocolError
from ..worker.wire.tensors import Array, TensorChannel, Tensors
from .listener import listen
from .worker import Worker

_SHARED_MEMORY = Path("/dev/shm")
_CHECK_BYTES = 64
_NUMPY_VALUES = (np.ndarray, np.generic)


@dataclass(frozen=True, slots=True)
class RunTimes:
    device_s: float
    round_trip_s: float


class TensorLink:
    """A blocking tensor connection. An event loop would take longer than a small graph does."""

    def __init__(self, worker: Worker, channel: TensorChannel) -> None:
        self.worker, self._channel = worker, channel
        self.buffer: Path | None = None
        self.times = RunTimes(0, 0)
        """The times of the latest run."""
        self._failure: WorkerError | None = None
        self.limit_calls("load_timeout")  # Some providers compile in the first run.

    @classmethod
    async def open(cls, worker: Worker) -> Self:
        async with listen(worker.route.settings.worker_address) as listener:
            await worker.call(listener.connect)
            connection = await worker.wait(listener.accepted, "connect", "start_timeout")
        return cls(worker, TensorChannel(connection.socket))

    @property
    def transport(self) -> str:
        return "shared memory" if self._channel.is_shared else "socket"

    def limit_calls(self, timeout: str) -> None:
        self._timeout = timeout
        self._channel.socket.settimeout(getattr(self.worker.route.settings, timeout))

    def run(self, inputs: Mapping[str, Array], out: Mapping[str, Array] | None = None) -> Tensors:
        return self.request(inputs, {}, out)[0]

    def request(
        self, inputs: Mapping[str, Array], message: Message, out: Mapping[str, Array] | None = None
    ) -> tuple[Tensors, Message]:
        """Send the tensors with a message, and return the worker's tensors and message."""
        started = time.perf_counter()
        for name, array in inputs.items():
            if not isinstance(array, _NUMPY_VALUES) or array.dtype.kind not in "biufc":
                raise BadInput(f'The input "{name}" must be a numpy array of numbers.')
        outputs, reply = self._exchange(inputs, message)
        if "error" in reply:
            raise self.worker.call_failed(f"the run failed: {reply['error']}")
        if out is not None:
            for name, array in outputs.items():
                if name not in out or out[name].shape != array.shape:
                    raise BadInput(f'out needs an array "{name}" of shape {list(array.shape)}.')
                out[name][...] = array
            outputs = dict(out)
        elif reply["shared"]:
            outputs = {name: array.copy() for name, array in outputs.items()}
        self.times = RunTimes(reply["device_s"], time.perf_counter() - started)
        return outputs, reply

    async def share(self, request_bytes: int, reply_bytes: int) -> None:
        """Switch to a shared buffer, if a check shows that both processes see the same bytes."""
        split = max(request_bytes, _CHECK_BYTES)
        try:
            self.buffer = _make_buffer(split + max(reply_bytes, _CHECK_BYTES))
            self.worker.remove_after_exit(self.buffer)
            self._channel.share(self.buffer, split, sends_first_part=True)
            path = self.worker.route.python.path_to(self.buffer)
            await self.worker.call(Share(path, split))
            # Check twice: a caching file system, as between WSL and Windows, passes once.
            if self._echoes() and self._echoes():
                with contextlib.suppress(OSError):  # Windows cannot delete a file that is mapped.
                    self.buffer.unlink()
                return
        except (OSError, HarnessError):
            pass
        self._channel.unshare()
        await self.worker.call(Unshare())

    async def close(self) -> None:
        self._failure = self._failure or WorkerError(
            f"{self.worker.route.name}: the link is closed."
        )
        self._channel.socket.close()
        self._channel.unshare()
        await asyncio.shield(self._remove_buffer_after_worker())

    async def _remove_buffer_after_worker(self) -> None:
        await self.worker.close()
        if self.buffer and self.worker.is_gone:
            with contextlib.suppress(OSError):
                self.buffer.unlink()

    def _echoes(self) -> bool:
        nonce = np.frombuffer(os.urandom(_CHECK_BYTES), np.uint8)
        echoed, reply = self._exchange({"nonce": nonce}, {"echo": True})
        return bool(reply["shared"]) and np.array_equal(echoed["nonce"], ~nonce)

    def _exchange(self, tensors: Mapping[str, Array], request: Message) -> tuple[Tensors, Message]:
        if self._failure:
            raise self._failure
        try:
            self._channel.send(tensors, request)
            return self._channel.receive()
        except TimeoutError:
            limit = self._channel.socket.gettimeout()
            why = f"did not finish a run within --{dashed(self._timeout)} ({limit:g} s)"
            self._failure = self.worker.kill_blocking(why)
        except ProtocolError as error:
            self._failure = self.worker.kill_blocking(f"broke the protocol: {error}")
        except OSError:
            self._failure = self.worker.kill_blocking(None)
        except BaseException:  # The late reply would be mistaken for the next run's reply.
            self._failure = self.worker.kill_blocking("was interrupted in a run")
            raise
        raise self._failure


def _make_buffer(size: int) -> Path:
    folder = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else Path(tempfile.gettempdir())
    descriptor, name = tempfile.mkstemp(".buffer", "edge-harness-", folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # Otherwise a full /dev/shm causes SIGBUS later.
                os.posix_fallocate(descriptor, 0, size)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)
