"""A worker as the OS sees it: its output, its process tree, its memory and its end."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from typing import Any

import psutil

from ..machine.processes import ProcessTree
from .memory import TreeMemory

_TAIL_BYTES = 16 << 10
_TAIL_LINES = 20
_COLOURS = re.compile(r"\x1b\[[0-9;]*m|\x00")  # On Windows, ONNX Runtime logs in UTF-16.
_SAMPLE_INTERVAL_S = 2.0  # A sample reads the whole process table, which the decode loop feels.
_GUARD_PATIENCE_S = 2.0


class WorkerProcess:
    """Threads do the watching, so it goes on while the event loop is busy or not running."""

    def __init__(
        self, command: list[str], env: dict[str, str], ticket: dict[str, Any], on_gpu: bool = False
    ) -> None:
        self._popen = subprocess.Popen(
            command,
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A group of its own: Ctrl-C is ours to handle, and its children can be killed with it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.pid = self._popen.pid
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.was_killed = self.was_late = False
        self._tree = ProcessTree([self.pid])
        self.memory = TreeMemory(self._tree, on_gpu)
        self._tail = b""
        self._ended = threading.Event()
        self._drainer = threading.Thread(target=self._drain, daemon=True)
        self._drainer.start()
        threading.Thread(target=self._await_exit, daemon=True).start()
        threading.Thread(target=self._keep_sampling, daemon=True).start()
        assert self._popen.stdin
        self._lifeline = self._popen.stdin
        # Not an argument, which other users could read. If it is dead already, `exited` tells.
        with contextlib.suppress(OSError):
            self._lifeline.write(json.dumps({**ticket, "launched_pid": self.pid}).encode() + b"\n")

    @property
    def has_exited(self) -> bool:
        return self._ended.is_set()

    @property
    def has_crashed(self) -> bool:
        return bool(self._popen.returncode) and not self.was_killed

    def describe_exit(self) -> str:
        status = self._popen.returncode
        if status < 0 and sys.platform != "win32":
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status if status < 256 else hex(status)}"

    def tail(self) -> list[str]:
        """The last lines that it printed."""
        lines = _COLOURS.sub("", self._tail.decode(errors="replace")).splitlines()
        return [line[-400:] for line in lines if line.strip()][-_TAIL_LINES:]

    async def end(self, patience_s: float, by_guard: bool = False) -> bool:
        """Wait `patience_s` for it to exit, then kill what is left. True once all of it is gone.

        `by_guard` is for a worker on another OS, which only the guard beside it can kill.
        """
        self._tree.rescan()
        await asyncio.wait([self.exited], timeout=patience_s)
        # Noted first, since its guard may kill it before we do.
        self.was_late = not self.has_exited
        self.cut_lifeline()
        if by_guard:
            await asyncio.wait([self.exited], timeout=_GUARD_PATIENCE_S)
        self._kill()
        deadline = time.monotonic() + _GUARD_PATIENCE_S + patience_s
        while not self.exited.done() or self._tree.living():
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.01)
        await asyncio.to_thread(self._drainer.join, 0.5)
        return True

    def wait_blocking(self, patience_s: float) -> bool:
        ended = self._ended.wait(patience_s)
        self._drainer.join(0.5 if ended else 0)
        return ended

    def tell_guard(self, path: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._lifeline.write(path.encode() + b"\n")

    def cut_lifeline(self) -> None:
        """Its guard then kills it, on whichever OS it runs."""
        self._lifeline.close()

    def _kill(self) -> None:
        if self._popen.poll() is None:
            self.was_killed = True
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    self._popen.kill()
                else:
                    os.killpg(self.pid, signal.SIGKILL)
        for process in self._tree.living():
            with contextlib.suppress(psutil.Error):  # It checks that the pid was not reused.
                process.kill()

    def _drain(self) -> None:
        assert self._popen.stdout
        with self._popen.stdout as output:
            while data := output.read(1 << 16):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]

    def _await_exit(self) -> None:
        self._popen.wait()
        self._ended.set()
        with contextlib.suppress(RuntimeError):  # The loop may have closed.
            self.exited.get_loop().call_soon_threadsafe(self.exited.set_result, None)

    def _keep_sampling(self) -> None:
        while not self._ended.wait(_SAMPLE_INTERVAL_S):
            self.memory.sample()
