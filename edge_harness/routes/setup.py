"""The virtual environments that `edge-harness setup` builds, one per route."""

import json
import logging
import platform
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ..config.cache import CACHE_VARIABLE, cache_folder
from ..config.secrets import scrub, secret_values
from ..errors import HarnessError, Refusal, Refused
from ..machine import laptop, windows
from ..machine.devices.nvidia import nvidia_gpus
from .interpreters.answer import NoAnswer
from .interpreters.description import describe
from .interpreters.interpreter import Interpreter
from .interpreters.locate import interpreter_problem, locate, needs_foreign_worker, system_problem
from .route import Route

log = logging.getLogger(__name__)

_UV = "uv>=0.9"
# numpy has wheels for Windows on Arm since 2.3, which needs Python 3.11.
_NUMPY = ("numpy==2.2.6; python_version < '3.11'", "numpy==2.3.5; python_version >= '3.11'")
_PROGRESS_S = 5.0
_DESCRIBE_TIMEOUT_S = 60


def built_interpreter(spec: Route) -> str | None:
    """Return the interpreter built for this route, or for a route with the same requirements."""
    for marker in (_marker_path(spec.name), *sorted(_marker_path("*").parent.glob("*.json"))):
        built = _read_marker(marker)
        if built and (marker.stem == spec.name or built[1] == _contents(spec)):
            return built[0]
    return None


def build_environment(spec: Route, base: str | None) -> str:
    """Build the route's environment from `base`, unless it is up to date. Return its Python."""
    if problem := system_problem(spec):
        raise setup_refusal(spec, *problem)
    if not spec.requirements:
        needs = f"It needs {spec.beyond_setup}. Set {spec.variable('PYTHON')} to its interpreter."
        raise setup_refusal(
            spec, "there is nothing to install.", needs if spec.beyond_setup else ""
        )
    marker = _marker_path(spec.name)
    with building(spec):
        built = _read_marker(marker)
        if built and built[1] == _contents(spec) and base is None:
            log.info("%s is already set up", spec.name)
            return built[0]
        base_python = _base_interpreter(spec, base)
        _check_wheels(spec, base_python)
        marker.unlink(missing_ok=True)  # Only a complete environment has a marker.
        python = _build(spec, base_python)
        marker.write_text(json.dumps({"python": python, "requirements": _contents(spec)}))
        return python


@contextmanager
def building(spec: Route) -> Iterator[None]:
    """Hold the lock on the route's environment, and explain a failure of the disk."""
    lock = _marker_path(spec.name).with_suffix(".lock")
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock):
            yield
    except OSError as error:
        raise HarnessError(
            f"Cannot build in {lock.parent} ({error}). Fix the folder, or set {CACHE_VARIABLE}."
        ) from None


def pinned_requirements(spec: Route) -> list[str]:
    """Return everything that `setup` installs for the route."""
    return [*spec.requirements, *_NUMPY]


def driver_problem(spec: Route, driver: str | None) -> tuple[str, str] | None:
    """Return the reason and the remedy if NVIDIA's `driver` is too old for the route's wheels."""
    needed, major = spec.wheels and spec.wheels.nvidia_driver, (driver or "").partition(".")[0]
    if not (needed and major.isdigit() and int(major) < needed):
        return None
    return (
        f"its wheels need NVIDIA's driver {needed} or later, and this host has {driver}.",
        f"Update the driver, or set {spec.variable('PYTHON')} to a build for an older CUDA.",
    )


def _check_wheels(spec: Route, base_python: Interpreter) -> None:
    """Raise Refused if the route has no wheels for this interpreter or this driver."""
    if not spec.wheels:
        return
    for gpu in nvidia_gpus() if spec.wheels.nvidia_driver else ():
        if problem := driver_problem(spec, gpu.device.driver):
            raise setup_refusal(spec, *problem)
    try:
        found = describe(base_python, spec.env, _DESCRIBE_TIMEOUT_S)
    except NoAnswer:
        return  # The build step will report what is wrong with the interpreter.
    if found.platform not in spec.platforms:
        raise setup_refusal(
            spec,
            f"it has no wheels for {found.platform}, only for {', '.join(spec.platforms)}.",
            "Name a Python for one of these with --python, or build the runtime yourself and "
            f"set {spec.variable('PYTHON')} to its interpreter.",
        )
    if found.python not in spec.wheels.pythons:
        raise setup_refusal(
            spec,
            f"it has no wheels for Python {found.python}.",
            f"Install Python {' or '.join(spec.wheels.pythons)}, and name it with --python.",
        )


def _contents(spec: Route) -> list[str]:
    return [*pinned_requirements(spec), *spec.requirements_without_deps]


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
        raise setup_refusal(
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
    log.info("Building the environment of %s in %s", spec.name, folder)
    on_windows = base_python.is_foreign or platform.system() == "Windows"
    python = Interpreter(str(folder / ("Scripts/python.exe" if on_windows else "bin/python")))
    if laptop.is_attached() and not base_python.is_foreign:
        _install_from_laptop(spec, base_python, folder)
    else:
        _install(spec, base_python, folder, python)
    if spec.patch:
        _run(spec, python, spec.patch)
    return python.executable


def nvidia_driver() -> str | None:
    return next((gpu.device.driver for gpu in nvidia_gpus()), None)


def _install_from_laptop(spec: Route, base_python: Interpreter, folder: Path) -> None:
    wheels = {
        "requirements": pinned_requirements(spec),
        "without_deps": spec.requirements_without_deps,
        "uv_options": spec.uv_options,
        "nvidia_driver": nvidia_driver() if spec.uv_options else None,
    }
    shutil.rmtree(folder, ignore_errors=True)
    laptop.ask("install_wheels", wheels=wheels, python=base_python.executable, folder=str(folder))


def _install(spec: Route, base_python: Interpreter, folder: Path, python: Interpreter) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _run(spec, base_python, "venv", "--clear", base_python.path_to(folder))
    python_path = Path(python.executable)
    if base_python.is_foreign:  # WSL starts only files that are marked as executable.
        python_path.chmod(python_path.stat().st_mode | 0o111)
    if spec.uv_options:
        _run(spec, python, "pip", "install", "--only-binary=:all:", _UV)
        _run(spec, python, "uv", "pip", "install", *spec.uv_options, *pinned_requirements(spec))
    else:
        _run(spec, python, "pip", "install", "--only-binary=:all:", *pinned_requirements(spec))
    if alone := spec.requirements_without_deps:
        _run(spec, python, "pip", "install", "--only-binary=:all:", "--no-deps", *alone)


def _run(spec: Route, python: Interpreter, program: str | Path, *arguments: str) -> None:
    """Run a module or a script in the interpreter."""
    start = [python.path_to(program)] if isinstance(program, Path) else ["-m", program]
    remedy = (
        "Check that this host can reach the packages, and that they are built for this Python "
        "and processor; use --python to build from another Python. "
        f"Or set {spec.variable('PYTHON')}."
    )
    command = [*python.launch, *start, *arguments]
    run_installer(spec, str(program), command, python.environment(spec.env), remedy)


def run_installer(
    spec: Route, name: str, command: list[str], env: dict[str, str], remedy: str
) -> None:
    """Run a command and log its progress. If it fails, raise Refused with its last lines."""
    tail: deque[str] = deque(maxlen=3)
    secrets, show_at = secret_values(spec.env), 0.0
    with subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        encoding="utf-8",
    ) as process:
        for line in filter(str.strip, process.stdout or ()):
            tail.append(scrub(line.strip(), secrets))
            if (now := time.monotonic()) >= show_at:
                log.info("  %.150s", tail[-1], extra={"progress": (0, None)})
                show_at = now + _PROGRESS_S
    if process.returncode:
        message = f"{name} failed, so the route is not set up: {' '.join(tail):.600}"
        raise setup_refusal(spec, message, remedy)


def setup_refusal(spec: Route, message: str, remedy: str) -> Refused:
    return Refused(Refusal("route_unavailable", f"{spec.name}: {message}", remedy))
