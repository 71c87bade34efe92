"""Put one question to a child process, and wait a bounded time for the line that answers it."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

_LONGEST_LINE = 1 << 20
_POLL_S = 0.05
_GRACE_S = 2.0  # For an exit after the answer, or for output still on its way after an exit.


class NoAnswer(Exception):
    """The child ended without answering. The message says how."""


def ask(
    command: Sequence[str], env: Mapping[str, str], question: str, prefix: str, timeout_s: float
) -> str:
    """What follows `prefix` on a line of its output. Raises `NoAnswer` or `TimeoutError`.

    `subprocess.run` would wait for the pipe to close, on Windows even past its timeout. A driver
    may hang at exit, or start a service that inherits the pipe and never closes it.
    """
    pipe = subprocess.PIPE
    child = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
    assert child.stdin
    assert child.stdout
    reader = _Reader(child.stdout, prefix)
    deadline = time.monotonic() + timeout_s
    try:
        reader.start()
        with contextlib.suppress(OSError), child.stdin:  # It may have died already.
            child.stdin.write(question.encode())
        while reader.is_alive() and child.poll() is None:
            if time.monotonic() > deadline:
                raise TimeoutError
            reader.join(_POLL_S)
        reader.join(_GRACE_S)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_S)
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_S)
    if reader.last_line.startswith(prefix):
        return reader.last_line.removeprefix(prefix)
    said = f": {reader.last_line[-300:]}" if reader.last_line else ""
    raise NoAnswer(f"it exited with status {child.returncode} and no answer{said}")


class _Reader(threading.Thread):
    """Reads up to the answer or the end. A daemon, since neither may ever come."""

    def __init__(self, output: IO[bytes], prefix: str) -> None:
        super().__init__(daemon=True)
        self._output, self._prefix = output, prefix
        self.last_line = ""

    def run(self) -> None:
        with self._output:
            while line := self._output.readline(_LONGEST_LINE):
                self.last_line = line.decode(errors="replace").strip() or self.last_line
                if self.last_line.startswith(self._prefix):
                    return
