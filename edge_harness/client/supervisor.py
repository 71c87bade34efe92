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


def _kill_at_end_of_input(program: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError):
        while os.read(0, 512):
            pass
    if sys.platform != "win32":  # The controller made this process group for the program alone.
        os.killpg(0, signal.SIGKILL)
    program.kill()


def main() -> int:
    command = json.loads(sys.stdin.buffer.readline())["command"]
    prepare = _die_with_parent if sys.platform == "linux" else None
    try:
        program = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=prepare)
    except OSError as error:
        print(error)
        return 1
    threading.Thread(target=_kill_at_end_of_input, args=[program], daemon=True).start()
    if (status := program.wait()) < 0:
        print(f"Killed by signal {-status} ({signal.strsignal(-status)}).")
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main())
