"""Send one request to a child process, and wait for the answer line with a timeout."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

_LONGEST_LINE = 1 << 20
_POLL_S = 0.05
_GRACE_S = 2.0  # Time to exit after the answer, or for output to arrive after the exit.


class NoAnswer(Exception):
    """The child process exited without answering. The message gives the exit status."""


def ask(
    command: Sequence[str], env: Mapping[str, str], question: str, prefix: str, timeout_s: float
) -> str:
    """Return the text after `prefix` in the child's output. Raises NoAnswer or TimeoutError.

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
        with contextlib.suppress(OSError), child.stdin:  # The child may have exited.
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
    detail = f": {reader.last_line[-300:]}" if reader.last_line else ""
    raise NoAnswer(f"it exited with status {child.returncode} and no answer{detail}")


class _Reader(threading.Thread):
    """A thread that reads until the answer or EOF. It is a daemon, as neither may arrive."""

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
