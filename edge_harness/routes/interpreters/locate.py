"""Which system a route's worker needs, and where its interpreter may be."""

import os
import platform
import re
import shutil
from pathlib import Path, PureWindowsPath

from ...errors import HarnessError
from ...machine import windows
from ..route import Route
from .interpreter import Interpreter


def needs_foreign_worker(spec: Route) -> bool:
    hidden = spec.hidden_in_wsl and windows.in_wsl()
    return platform.system() != "Windows" and (hidden or platform.system() not in spec.systems)


def system_problem(spec: Route) -> tuple[str, str] | None:
    """Return the reason and the remedy if the route's worker cannot run on this host."""
    if not needs_foreign_worker(spec):
        return None
    if platform.system() == "Linux":
        return windows.problem()
    systems = " or ".join(spec.systems)
    return f"it needs {systems}, and this host runs {platform.system()}.", f"Run it on {systems}."


def vendor_interpreters(spec: Route) -> list[str]:
    """Return the interpreters that the vendor's installer added, newest first."""
    found: list[Path] = []
    for variable, pattern in spec.vendor_pythons:
        if root := os.environ.get(variable) or windows.user_folder(variable):
            found += Path(root).glob(pattern)
    return list(map(str, sorted(found, key=_version_in, reverse=True)))


def _version_in(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", path.parent.name)]


def locate(python: str) -> str:
    """Return the local path of an interpreter given as a path, a Windows path or a command."""
    if platform.system() != "Windows" and PureWindowsPath(python).drive and not windows.problem():
        try:
            return str(windows.to_local_path(python))
        except HarnessError:
            return python
    # Do not resolve links: a virtual environment is identified by the location of its link.
    return str(Path(shutil.which(python) or os.path.expanduser(python)).absolute())


def interpreter_problem(interpreter: Interpreter, spec: Route) -> str | None:
    """Return why the interpreter is unusable, if that is known without starting it."""
    if interpreter.is_foreign and (problem := windows.problem()):
        return f"{problem[0].rstrip('.')}; turn interop on, or set {windows.LAUNCHER_VARIABLE}"
    if not os.path.isfile(interpreter.executable):
        return "no such file"
    if needs_foreign_worker(spec) and not interpreter.is_foreign:
        return "it is not a Windows interpreter"
    return None
