"""The virtual environments that `edge-harness setup` builds, one per route."""

import json
import logging
import platform
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

import filelock

from ..config.cache import CACHE_VARIABLE, cache_folder
from ..config.secrets import scrub, secret_values
from ..errors import HarnessError, Refusal, Refused
from ..machine import windows
from .interpreters.interpreter import Interpreter
from .interpreters.locate import interpreter_problem, locate, needs_foreign_worker, system_problem
from .route import Route

log = logging.getLogger(__name__)

_UV = "uv>=0.9"
_NUMPY = ("numpy==2.2.6; python_version < '3.14'", "numpy==2.4.6; python_version >= '3.14'")


def built_interpreter(spec: Route) -> str | None:
    """Return the interpreter built for this route, or for a route with the same requirements."""
    for marker in (_marker_path(spec.name), *sorted(_marker_path("*").parent.glob("*.json"))):
        built = _read_marker(marker)
        if built and (marker.stem == spec.name or built[1] == _requirements(spec)):
            return built[0]
    return None


def build_environment(spec: Route, base: str | None) -> str:
    """Build the route's environment from `base`, unless it is up to date. Return its Python."""
    if problem := system_problem(spec):
        raise _refusal(spec, *problem)
    if not spec.requirements:
        needs = f"It needs {spec.beyond_setup}. Set {spec.variable('PYTHON')} to its interpreter."
        raise _refusal(spec, "there is nothing to install.", needs if spec.beyond_setup else "")
    marker = _marker_path(spec.name)
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(marker.with_suffix(".lock")):
            built = _read_marker(marker)
            if built and built[1] == _requirements(spec) and base is None:
                log.info("%s is already set up", spec.name)
                return built[0]
            base_python = _base_interpreter(spec, base)
            marker.unlink(missing_ok=True)  # Only a complete environment has a marker.
            python = _build(spec, base_python)
            marker.write_text(json.dumps({"python": python, "requirements": _requirements(spec)}))
            return python
    except OSError as error:
        raise HarnessError(
            f"Cannot build in {marker.parent} ({error}). Fix the folder, or set {CACHE_VARIABLE}."
        ) from None


def _requirements(spec: Route) -> list[str]:
    return [*spec.requirements, *_NUMPY]


def _marker_path(route: str) -> Path:
    return cache_folder() / "envs" / f"{route}.json"


def _read_marker(marker: Path) -> tuple[str, list[str]] | None:
    try:
        built = json.loads(marker.read_bytes())
        return (built["python"], built["requirements"]) if Path(built["python"]).exists() else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _base_interpreter(spec: Route, base: str | None) -> Interpreter:
    if base is None and needs_foreign_worker(spec):
        # Try py.exe first: python.exe may be only a shortcut to the Microsoft Store.
        base = shutil.which("py.exe") or shutil.which("python.exe") or "python.exe"
    base_python = Interpreter(locate(base or sys.executable))
    if problem := interpreter_problem(base_python, spec):
        system = "Windows " if needs_foreign_worker(spec) else ""
        raise _refusal(
            spec,
            f"there is no {system}Python to build from ({base}: {problem}).",
            f"Install a {system}Python, 3.11 or later, and name it with --python.",
        )
    return base_python


def _build(spec: Route, base_python: Interpreter) -> str:
    folder = cache_folder() / "envs" / spec.name
    # Windows loads DLLs from WSL's disk slowly or not at all, so build on a Windows disk.
    if base_python.is_foreign and base_python.path_to(folder.parent).startswith("\\\\"):
        local = windows.user_folder("LOCALAPPDATA")
        folder = local / "edge-harness" / "envs" / spec.name if local else folder
    folder.mkdir(parents=True, exist_ok=True)
    log.info("Building the environment of %s in %s", spec.name, folder)
    _run(spec, base_python, "venv", "--clear", base_python.path_to(folder))
    on_windows = base_python.is_foreign or platform.system() == "Windows"
    python = Interpreter(str(folder / ("Scripts/python.exe" if on_windows else "bin/python")))
    python_path = Path(python.executable)
    if base_python.is_foreign:  # WSL starts only files that are marked as executable.
        python_path.chmod(python_path.stat().st_mode | 0o111)
    if spec.uv_options:
        _run(spec, python, "pip", "install", "--only-binary=:all:", _UV)
        _run(spec, python, "uv", "pip", "install", *spec.uv_options, *_requirements(spec))
    else:
        _run(spec, python, "pip", "install", "--only-binary=:all:", *_requirements(spec))
    return python.executable


def _run(spec: Route, python: Interpreter, module: str, *arguments: str) -> None:
    tail: deque[str] = deque(maxlen=3)
    secrets = secret_values(spec.env)
    with subprocess.Popen(
        [*python.launch, "-m", module, *arguments],
        env=python.environment(spec.env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        encoding="utf-8",
    ) as process:
        for line in filter(str.strip, process.stdout or ()):
            tail.append(scrub(line.strip(), secrets))
            log.info("  %.150s", tail[-1])
    if process.returncode:
        raise _refusal(
            spec,
            f"{module} failed, so the route is not set up: {' '.join(tail):.600}",
            "Check that this host can reach the packages, and that they are built for this Python "
            f"and processor; use --python to build from another Python. "
            f"Or set {spec.variable('PYTHON')}.",
        )


def _refusal(spec: Route, message: str, remedy: str) -> Refused:
    return Refused(Refusal("route_unavailable", f"{spec.name}: {message}", remedy))
