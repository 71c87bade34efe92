"""A worker's OS process: its output, process tree, memory and exit."""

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
from collections.abc import Callable
from typing import Any

import psutil

from ..machine.processes import ProcessTree
from .memory import TreeMemory

_TAIL_BYTES = 16 << 10
_TAIL_LINES = 20
_COLOURS = re.compile(r"\x1b\[[0-9;]*m|\x00")  # On Windows, ONNX Runtime logs in UTF-16.
_SAMPLE_INTERVAL_S = 2.0  # A sample reads the whole process table, which slows decoding.
_GUARD_TIMEOUT_S = 2.0


class WorkerProcess:
    """A worker process, monitored by threads so that a busy event loop does not matter."""

    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        startup: dict[str, Any],
        on_gpu: bool = False,
        on_output: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self._popen = subprocess.Popen(
            command,
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A separate process group does not get Ctrl-C, and can be killed as a whole.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.pid = self._popen.pid
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.was_killed = self.exit_timed_out = False
        self._tree = ProcessTree([self.pid])
        self.memory = TreeMemory(self._tree, on_gpu)
        self._tail, self._on_output = b"", on_output
        self._ended = threading.Event()
        self._drainer = threading.Thread(target=self._drain, daemon=True)
        self._drainer.start()
        threading.Thread(target=self._await_exit, daemon=True).start()
        threading.Thread(target=self._keep_sampling, daemon=True).start()
        assert self._popen.stdin
        self._stdin = self._popen.stdin
        # Send the token on stdin, because other users can read command-line arguments.
        # If the process has already died, `exited` reports that.
        with contextlib.suppress(OSError):
            self._stdin.write(json.dumps({**startup, "launched_pid": self.pid}).encode() + b"\n")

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
        """Return the last lines of the process's output."""
        lines = _COLOURS.sub("", self._tail.decode(errors="replace")).splitlines()
        return [line[-400:] for line in lines if line.strip()][-_TAIL_LINES:]

    async def end(self, timeout_s: float, by_guard: bool = False) -> bool:
        """Wait `timeout_s` for an exit, then kill the process tree. Return whether all exited.

        Set `by_guard` for a worker on another OS, which only its guard process can kill.
        """
        self._tree.rescan()
        await asyncio.wait([self.exited], timeout=timeout_s)
        # Record this before closing stdin, which makes the guard kill the worker.
        self.exit_timed_out = not self.has_exited
        self.close_stdin()
        if by_guard:
            await asyncio.wait([self.exited], timeout=_GUARD_TIMEOUT_S)
        self._kill()
        deadline = time.monotonic() + _GUARD_TIMEOUT_S + timeout_s
        while not self.exited.done() or self._tree.living():
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.01)
        await asyncio.to_thread(self._drainer.join, 0.5)
        return True

    def wait_blocking(self, timeout_s: float) -> bool:
        ended = self._ended.wait(timeout_s)
        self._drainer.join(0.5 if ended else 0)
        return ended

    def shared_memory_files(self) -> set[str]:
        """Return the processes' shared memory files, which remain after a kill on Linux."""
        self._tree.rescan()
        files: set[str] = set()
        for process in self._tree.living() if psutil.LINUX else ():
            with contextlib.suppress(psutil.Error):
                files.update(each.path for each in process.memory_maps())
        return {path for path in files if path.startswith("/dev/shm/psm_")}

    def tell_guard(self, path: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stdin.write(path.encode() + b"\n")

    def close_stdin(self) -> None:
        """Close stdin. The guard then kills the worker, on any OS."""
        self._stdin.close()

    def _kill(self) -> None:
        if self._popen.poll() is None:
            self.was_killed = True
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    self._popen.kill()
                else:
                    os.killpg(self.pid, signal.SIGKILL)
        for process in self._tree.living():
            with contextlib.suppress(psutil.Error):  # psutil checks that the pid was not reused.
                process.kill()

    def _drain(self) -> None:
        assert self._popen.stdout
        with self._popen.stdout as output:
            while data := output.read(1 << 16):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                self._on_output(data)

    def _await_exit(self) -> None:
        self._popen.wait()
        self._ended.set()
        with contextlib.suppress(RuntimeError):  # The loop may have closed.
            self.exited.get_loop().call_soon_threadsafe(self.exited.set_result, None)

    def _keep_sampling(self) -> None:
        while not self._ended.wait(_SAMPLE_INTERVAL_S):
            self.memory.sample()
