"""The agent's start and end. It lives as long as the connection, and leaves no process behind."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from .command import BoardCommand
from .link import GREETING, AgentLink
from .storage import Storage, output_of

# On Windows, platform.machine() gives the host's processor even for an emulated Python.
_DESCRIBE = """
import json, platform, sys, sysconfig
built_for = sysconfig.get_platform().split("-")[-1] if sys.platform == "win32" else None
print(json.dumps({
    "executable": sys.executable, "version": platform.python_version(),
    "system": platform.system(), "machine": built_for or platform.machine(),
    "is_64_bit": sys.maxsize > 2**32, "libc": platform.libc_ver(),
}))"""


def main(cache_variable: str, silence_s: float) -> NoReturn:
    cache = _cache_folder(cache_variable)
    try:
        storage = Storage(cache / "ssh")
    except OSError as error:
        sys.exit(f"Cannot write to {cache} ({error.strerror}). Set {cache_variable} on that host.")
    link = AgentLink(sys.stdin.buffer, sys.stdout.buffer, silence_s)
    command, profile = BoardCommand(link), Path.home() / "edge-harness.toml"
    (empty_profile := storage.scratch / "empty.toml").touch()
    for name in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], lambda *_: link.close())

    def places() -> dict[str, str]:
        own = profile if os.path.isfile(profile) else empty_profile
        found = {"cache": cache, "scratch": storage.scratch, "profile": own}
        return {name: path.as_posix() for name, path in found.items()}

    handlers: list[Any] = [places, describe, time.time, command.run, command.stop]
    handlers += [storage.exists, storage.remove, storage.list_files, storage.compare, storage.write]
    handlers += [storage.read, storage.unpack, storage.new_records, storage.mark_fetched]
    try:
        sys.stdout.buffer.write(b"\n" + GREETING + b"\n")
        sys.stdout.buffer.flush()
        link.start({each.__name__: each for each in handlers})
        link.lost.wait()
        command.stop()
        storage.close()
    finally:
        os._exit(0)  # A normal exit would wait for the thread that reads standard input.


def describe(python: str | None) -> Any:
    """Describe an interpreter, or else the agent's own."""
    return json.loads(output_of(python or sys.executable, "-I", "-c", _DESCRIBE))


def _cache_folder(variable: str) -> Path:
    """Return the harness's cache folder. The agent cannot use platformdirs, as the harness does."""
    if chosen := os.environ.get(variable):
        return Path(os.path.expanduser(chosen)).absolute()
    if sys.platform == "win32":
        return Path(os.environ["LOCALAPPDATA"], "edge-harness", "Cache")
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual, "edge-harness")
