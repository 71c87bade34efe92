"""The decode loop. Running requests each get one step in rotation. The rest wait for a slot."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..wire.calls import SchedulerStatus
from ..wire.messages import Progress, Send
from .request import Request, Slot


class Scheduler:
    """A round-robin scheduler.

    `run` has its own thread. The thread that reads the connection calls the other public methods.
    """

    def __init__(self, slots: Sequence[Slot], chunk_tokens: int, send: Send) -> None:
        self._free = list(slots)
        self._chunk_tokens = chunk_tokens
        self._send = send
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, Slot] = {}
        self._stepping: Request | None = None
        self._generated = 0

    def submit(self, request: Request) -> None:
        with self._changed:
            self._waiting.append(request)
            self._admit()

    def cancel(self, stream: int, epoch: int) -> None:
        with self._changed:
            if request := self._find(stream):
                request.cancel(epoch)
                # The loop finishes the request after the runtime returns.
                if request is self._stepping:
                    self._running[request].interrupt()
                else:
                    self._finish(request)

    def acknowledge(self, stream: int, chunks: int) -> None:
        with self._changed:
            if request := self._find(stream):
                request.unacknowledged_chunks -= chunks
                self._changed.notify()

    def status(self) -> SchedulerStatus:
        with self._changed:
            running = {str(request.stream): request.generated for request in self._running}
            waiting, cpu_s = [request.stream for request in self._waiting], time.process_time()
            return SchedulerStatus(running, waiting, len(self._free), self._generated, cpu_s)

    @contextmanager
    def borrow_slot(self) -> Iterator[Slot]:
        """Take a free slot away from the requests, for the caller's own steps."""
        with self._changed:
            if not self._free:
                raise RuntimeError("every slot is in use")
            slot = self._free.pop()
        try:
            yield slot
        finally:
            with self._changed:
                slot.reset()
                self._free.append(slot)
                self._admit()

    def run(self) -> None:
        with self._changed:
            while True:
                for request in self._running:
                    if request.can_step:
                        self._run_step(request)
                        break
                else:
                    self._changed.wait()

    def _admit(self) -> None:
        while self._waiting and self._free:
            request = self._waiting.popleft()
            request.queued_s = request.age_s()
            self._running[request] = self._free.pop()
            self._changed.notify()

    def _run_step(self, request: Request) -> None:
        # Move the request to the end of the queue.
        slot = self._running[request] = self._running.pop(request)
        self._stepping = request
        self._lock.release()  # Allow other calls, including a cancel, while the runtime works.
        try:
            token, failure = request.step(slot, self._chunk_tokens), None
        except Exception as error:
            token, failure = None, error
        self._lock.acquire()
        self._stepping = None

        if request.finish_reason == "cancelled":
            pass
        elif failure:
            request.finish_reason = "error"
            request.error = f"{type(failure).__name__}: {failure}"
        elif token is None:
            self._send(Progress())
        else:
            self._generated += 1
            request.add(token)

        if request.finish_reason:
            self._finish(request)
        elif request.chunk_is_due():
            self._send(request.take_chunk())

    def _finish(self, request: Request) -> None:
        if slot := self._running.pop(request, None):
            slot.reset()
            self._free.append(slot)
            self._admit()
        else:
            self._waiting.remove(request)
        self._send(request.take_chunk())

    def _find(self, stream: int) -> Request | None:
        requests = (*self._running, *self._waiting)
        return next((request for request in requests if request.stream == stream), None)
