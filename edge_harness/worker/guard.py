"""The guard: a small process that kills a worker when the controller's pipe closes.

A thread cannot do this job, because a runtime that is loading or stuck may hold the GIL for
minutes. Each line on the pipe names a file to remove when the pipe closes.

This file runs as a script and imports few modules, to use little memory.
"""

import os
import sys
from contextlib import suppress


def start(launched_pid: int) -> None:
    """Start a guard, and pass this process's standard input to the guard.

    `launched_pid` is the id of the process that the controller started.
    """
    import subprocess

    # On Windows a virtual environment's python.exe is only a launcher for the real interpreter.
    python = getattr(sys, "_base_executable", sys.executable) if os.name == "nt" else sys.executable
    subprocess.Popen(
        [python, "-I", "-S", __file__, str(os.getpid()), str(launched_pid)],
        stdin=0,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    # On Windows the guard's pending read would block any DLL that inspects standard input.
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)


def _await_end_of_input() -> list[str]:
    lines = b""
    with suppress(OSError):
        while data := os.read(0, 512):
            lines += data
    return lines.decode().splitlines()


def _remove(paths: list[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)  # noqa: PTH108 - pathlib is a large import


def _watch(worker_pid: int, launched_pid: int) -> None:
    if sys.platform == "win32":
        import _winapi

        # An open handle stops Windows from reusing the pid for another process.
        handle = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, worker_pid)
        files = _await_end_of_input()
        with suppress(OSError):  # The worker may have exited already.
            _winapi.TerminateProcess(handle, 1)
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
        _remove(files)  # Windows cannot delete a file that is mapped.
    else:
        import signal

        _remove(_await_end_of_input())
        # The controller created this process group for the worker alone.
        if os.getpgrp() == launched_pid:
            os.killpg(0, signal.SIGKILL)
        elif os.getppid() == worker_pid:
            os.kill(worker_pid, signal.SIGKILL)


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
