"""Run a program, and kill it when the controller's pipe closes.

The first line of the input gives the command. This file runs as a script, on the standard library.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    """Have Linux kill the program even if this supervisor is killed together with the harness."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _kill_at_end_of_input(program: "subprocess.Popen[bytes]", has_ended: threading.Event) -> None:
    with suppress(OSError):
        while os.read(0, 512):
            pass
    has_ended.set()
    program.kill()


def main() -> int:
    command = json.loads(sys.stdin.buffer.readline())["command"]
    prepare = _die_with_parent if sys.platform == "linux" else None
    try:
        program = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=prepare)
    except OSError as error:
        print(error)
        return 1
    has_ended = threading.Event()
    threading.Thread(target=_kill_at_end_of_input, args=[program, has_ended], daemon=True).start()
    status = program.wait()  # In a container without an init process, an orphan stays a zombie.
    if has_ended.is_set() and sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # The program may be a script that started the real one.
    if status < 0:
        print(f"Killed by signal {-status} ({signal.strsignal(-status)}).")
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main())
