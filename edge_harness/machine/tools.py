"""Run a short system program and read its output."""

import subprocess

from .osfiles import Unreadable


def output_of(*command: str, timeout_s: float, check: bool = True) -> bytes:
    """Return the command's standard output. Raise Unreadable if the command fails or times out."""
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=check, timeout=timeout_s
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise Unreadable(f"{command[0]} failed ({error})") from None
