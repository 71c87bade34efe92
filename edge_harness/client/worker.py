"""The client of one worker, from its start to its confirmed exit. Every wait has a timeout."""

import asyncio
import contextlib
import itertools
import logging
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from ..config.secrets import scrub, secret_values
from ..config.settings import dashed
from ..errors import HarnessError, WorkerError
from ..machine.osfiles import Unreadable
from ..planning.device_lock import DEVICE_LOCKS
from ..planning.ledger import Reservation
from ..planning.target import target_of
from ..routes.resolve import ResolvedRoute
from ..worker.wire.calls import Call, GetPeaks
from ..worker.wire.messages import Chunk, Hello, Reply
from ..worker.wire.protocol import VERSION, FrameReader, Message, ProtocolError, encode
from .listener import listen
from .memory import MemoryUse, measure_use
from .process import WorkerProcess

log = logging.getLogger(__name__)

T = TypeVar("T")

_EXIT_GRACE_S = 1.0  # A dying worker's link closes just before its exit status is known.


class Worker:
    """A running worker. After any failure except an error reply, it is killed and not reused."""

    pid: int
    versions: dict[str, str]
    _process: WorkerProcess

    def __init__(self, route: ResolvedRoute, reservation: Reservation) -> None:
        self.route, self.reservation = route, reservation
        self.on_chunk: Callable[[Chunk], None] = lambda chunk: None
        self.is_gone = False
        self.target = target_of(route)
        self._unlock: Callable[[], None] = lambda: None
        self._writer: asyncio.StreamWriter | None = None
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._progress_at = 0.0
        self._ending: asyncio.Task[str] | None = None
        self._end_is_known = False
        """Whether a caller asked the worker to stop, or has been told that it stopped."""
        self._stopped: asyncio.Future[None] = asyncio.Future()

    @classmethod
    async def start(cls, route: ResolvedRoute, service: str, reservation: Reservation) -> Self:
        """Start a worker, which owns the reservation and releases it on exit.

        `service` is a name in worker/serve.py's SERVICES, or `/path/file.py:ClassName`.
        """
        worker = cls(route, reservation)
        try:
            timeout_s = route.settings.load_timeout
            worker._unlock = await DEVICE_LOCKS.take(worker.target.lock_name, timeout_s)
            await worker._connect(service)
        except BaseException:
            await worker.close()
            raise
        return worker

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def is_usable(self) -> bool:
        return not self._stopped.done() and not self._process.has_exited

    def process_ids(self) -> set[int]:
        if self.route.python.is_foreign:
            raise Unreadable("the worker runs on another OS")
        return {self.pid}

    def notify(self, call: Call[Any], call_id: int | None = None) -> None:
        """Send a call without waiting for it."""
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode({"op": call.op, "id": call_id, "args": call}))

    async def call(self, call: Call[T]) -> T:
        """Send a call and return its reply, checked against the type that the call names."""
        if asyncio.get_running_loop() is not self._stopped.get_loop():
            raise RuntimeError(
                "An engine works only on the event loop that opened it. "
                'Under pytest, give the async fixture loop_scope="session".'
            )
        call_id = next(self._ids)
        answer = self._replies.setdefault(call_id, asyncio.Future())
        self.notify(call, call_id)
        reply = await self.wait(answer, f'answer "{call.op}"', call.timeout)
        if reply.error is not None:
            raise self.call_failed(self._explain(f'failed at "{call.op}": {reply.error}'))
        try:
            result: T = msgspec.convert(reply.result, call.reply_type)
        except msgspec.ValidationError as error:
            why = f'broke the protocol in answer to "{call.op}": {error}'
            raise await self.kill(why) from None
        return result

    def call_failed(self, detail: str) -> WorkerError:
        """Return the error for a call that the worker answered with a failure."""
        error = WorkerError(f"{self.route.name}: {detail}")
        error.detail = detail
        return error

    async def wait(
        self,
        future: asyncio.Future[T],
        doing: str,
        timeout: str = "call_timeout",
        before_blame: Callable[[], None] | None = None,
    ) -> T:
        """Wait for `future`, and kill the worker if the setting named by `timeout` runs out.

        Progress restarts only `call_timeout`. At the timeout, `before_blame` may raise a more
        accurate error, and then the worker is not killed.
        """
        limit: float = getattr(self.route.settings, timeout)
        since = time.monotonic()
        while not future.done():
            if self._ending:
                raise await self.kill(None)
            if timeout == "call_timeout":
                since = max(since, self._progress_at)
            if (remaining := since + limit - time.monotonic()) <= 0:
                if before_blame:
                    before_blame()
                raise await self.kill(f"did not {doing} within --{dashed(timeout)} ({limit:g} s)")
            either: list[asyncio.Future[Any]] = [future, self._stopped]
            await asyncio.wait(either, timeout=remaining, return_when=asyncio.FIRST_COMPLETED)
        return future.result()

    async def memory(self) -> MemoryUse:
        """Return the worker's peak memory so far, and update its reservation."""
        peaks = await self.call(GetPeaks())
        # For a worker on another OS, the controller's samples cover only the launcher.
        use = measure_use(peaks, None if self.route.python.is_foreign else self._process.memory)
        for pool, peak in use.by_pool(self.target).items():
            self.reservation.correct(pool, peak)
        return use

    async def kill(self, why: str | None) -> WorkerError:
        """Kill the worker and return the error to raise. The first reason given is kept."""
        self._end_is_known = True
        return WorkerError(f"{self.route.name}: {await asyncio.shield(self._stop(why, 0))}")

    async def crash(self) -> None:
        """Have the guard kill the worker while its link is open, so that it cannot clean up."""
        self._end_is_known = True
        for path in self._process.shared_memory_files():
            self._process.tell_guard(path)
        self._process.close_stdin()
        await asyncio.wait([self._process.exited], timeout=self.route.settings.close_timeout)
        await self.kill("was killed to test a restart")

    async def raise_if_lost(self) -> None:
        """Raise WorkerError if the worker died between calls and no caller has been told."""
        if not self.is_usable and not self._end_is_known:
            raise await self.kill(None)

    def kill_blocking(self, why: str | None) -> WorkerError:
        """Do what `kill` does, without the event loop. `why` is None if the worker exited."""
        if why is None:
            exited = self._process.wait_blocking(_EXIT_GRACE_S)
            why = self._process.describe_exit() if exited else "closed its link"
        self._process.close_stdin()
        return WorkerError(f"{self.route.name}: {self._explain(why)}")

    async def close(self) -> None:
        self._end_is_known |= hasattr(self, "_process") and self.is_usable
        grace_s = self.route.settings.close_timeout if self._writer else 0
        was_working = self._writer is not None and self.is_usable
        await asyncio.shield(self._stop("was closed", grace_s))
        if was_working and self._process.exit_timed_out:
            log.warning("%s: the worker exceeded --close-timeout and was killed", self.route.name)
        elif was_working and self._process.has_crashed:
            status = self._process.describe_exit()
            log.warning("%s: on closing, the worker %s", self.route.name, status)

    def remove_after_exit(self, path: Path) -> None:
        """Have the worker's guard remove the file, even if this process is killed."""
        self._process.tell_guard(self.route.python.path_to(path))

    async def _connect(self, service: str) -> None:
        route, python = self.route, self.route.python
        async with listen(route.settings.worker_address) as listener:
            try:
                self._process = WorkerProcess(
                    python.command(route.worker_script),
                    python.environment(route.variables),
                    {**vars(listener.connect), "service": python.reference_to(service)},
                    on_gpu=self.target.device.kind.startswith("gpu"),
                )
            except OSError as error:
                raise HarnessError(f"{route.name}: cannot start a worker ({error}).") from None
            self._process.exited.add_done_callback(lambda _: self._stop(None, 0))
            try:
                connection = await self.wait(listener.accepted, "connect", "start_timeout")
            except WorkerError as error:
                sent = "".join(f"\nIts port was sent {it}." for it in listener.protocol_errors)
                raise WorkerError(f"{error}{sent}") from None
        reader, self._writer = await asyncio.open_connection(sock=connection.socket)
        greeting = connection.hello
        if (version := greeting.get("protocol")) != VERSION:
            remedy = "Use the worker script of this edge-harness"
            raise await self.kill(f"speaks protocol {version!r:.20}, not {VERSION}. {remedy}")
        try:
            hello = msgspec.convert(greeting, Hello)
        except msgspec.ValidationError as error:
            raise await self.kill(f"broke the protocol in its hello: {error}") from None
        self.pid, self.versions = hello.pid, hello.versions
        self._process.memory.worker_pid = hello.pid
        self._receiver = asyncio.create_task(self._receive(reader))

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        frames = FrameReader()
        try:
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    frames.feed(data)
                    for message in iter(frames.next_message, None):
                        self._dispatch(message)
        except (ProtocolError, msgspec.ValidationError) as error:
            self._stop(f"broke the protocol: {error}", 0)
        else:
            self._stop(None, _EXIT_GRACE_S)

    def _dispatch(self, message: Message) -> None:
        kind = message.get("kind")
        if kind == "reply":
            reply = msgspec.convert(message, Reply)
            if reply.id not in self._replies:
                raise ProtocolError(f"a reply to call {reply.id}, which was never made")
            self._replies.pop(reply.id).set_result(reply)
            return
        # Replies do not count as progress: the link thread replies even if the runtime is stuck.
        self._progress_at = time.monotonic()
        if kind == "chunk":
            self.on_chunk(msgspec.convert(message, Chunk))
        elif kind != "progress":
            raise ProtocolError(f"a message of the unknown kind {kind!r:.40}")

    def _stop(self, why: str | None, grace_s: float) -> asyncio.Task[str]:
        """Start stopping the worker, only once. `why` is None if the worker exited by itself."""
        if self._ending is None:
            self._ending = asyncio.create_task(self._end(why, grace_s))
            self._stopped.set_result(None)
        return self._ending

    async def _end(self, why: str | None, grace_s: float) -> str:
        if self._writer:
            self._writer.transport.abort()
        if not hasattr(self, "_process"):
            self.reservation.release()
            self._unlock()
            return "the worker never started."
        foreign = self.route.python.is_foreign
        ended = await self._process.end(grace_s, by_guard=foreign)
        # Killing a foreign worker's launcher proves nothing about the worker.
        self.is_gone = ended and not (foreign and self._process.was_killed)
        if self.is_gone:
            self.reservation.release()
        self._unlock()
        if why is None:
            exited = ended and not self._process.was_killed
            why = self._process.describe_exit() if exited else "closed its link"
        return self._explain(why)

    def _explain(self, what: str) -> str:
        message = f"the worker {what.rstrip('.')}."
        if tail := self._process.tail():
            message += " Its output ends:\n" + textwrap.indent("\n".join(tail), "  | ")
        return scrub(message, secret_values(self.route.spec.env))
