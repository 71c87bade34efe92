"""Run Windows programs from Linux, through WSL interop or a launcher such as Wine."""

import os
import platform
import shlex
from functools import cache
from pathlib import Path

from ..errors import BadInput, HarnessError
from .osfiles import Unreadable
from .tools import output_of

LAUNCHER_VARIABLE = "EDGE_HARNESS_WINDOWS_LAUNCHER"
BINFMT_MISC = Path("/proc/sys/fs/binfmt_misc")

_TOOL_TIMEOUT_S = 60


def in_wsl() -> bool:
    return platform.system() == "Linux" and "microsoft" in platform.release().lower()


def has_interop() -> bool:
    entries = (BINFMT_MISC / name for name in ("WSLInterop", "WSLInterop-late"))
    return any(entry.exists() and entry.read_text().startswith("enabled") for entry in entries)


def launcher() -> list[str]:
    """Return the command prefix that starts a Windows program. It is empty under WSL interop."""
    try:
        return [] if has_interop() else shlex.split(os.environ.get(LAUNCHER_VARIABLE, ""))
    except ValueError as error:
        raise BadInput(f"Cannot parse {LAUNCHER_VARIABLE} ({error}). Fix its quoting.") from None


def problem() -> tuple[str, str] | None:
    """Return why this host cannot start Windows programs, and the remedy. Return None if it can."""
    if platform.system() == "Windows" or has_interop() or launcher():
        return None
    if in_wsl():
        return (
            "WSL interop is off, so a Windows interpreter cannot be started.",
            'Set "enabled = true" under [interop] in /etc/wsl.conf, then run "wsl --shutdown".',
        )
    system = platform.system()
    return f"the route needs Windows, and this host runs {system}.", "Run it on Windows or in WSL."


def to_windows_path(path: Path) -> str:
    return _translate("-w", str(path.absolute()))


def to_local_path(path: str) -> Path:
    return Path(_translate("-u", path))


def user_folder(variable: str) -> Path | None:
    """Return the local path of the folder in a Windows variable, such as USERPROFILE."""
    if platform.system() == "Windows":
        return Path(os.environ[variable]) if variable in os.environ else None
    if not has_interop():
        return None
    try:
        # /u selects UTF-16. The console's default code page would corrupt a name such as Zoë.
        echoed = _bytes_from("cmd.exe", "/u", "/c", f"echo %{variable}%")
        return to_local_path(echoed.decode("utf-16-le", errors="replace").strip())
    except HarnessError:
        return None


def shared_variables(names: list[str]) -> dict[str, str]:
    """Return the WSLENV setting that makes WSL pass these variables to a Windows program."""
    listed = [*os.environ.get("WSLENV", "").split(":"), *names]
    return {"WSLENV": ":".join(filter(None, listed))} if has_interop() else {}


def _translate(direction: str, path: str) -> str:
    tool = "wslpath" if has_interop() else "winepath"
    return os.fsdecode(_bytes_from(tool, direction, path)).rstrip("\r\n")


@cache
def _bytes_from(*command: str) -> bytes:
    try:
        return output_of(*command, timeout_s=_TOOL_TIMEOUT_S)
    except Unreadable as error:
        raise HarnessError(f"{error}. Check that {command[0]} runs on this host.") from None
