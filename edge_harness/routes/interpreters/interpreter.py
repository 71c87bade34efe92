"""A worker's Python interpreter: how to start it, and whether it has what a route needs."""

import hashlib
import os
import platform
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath

import msgspec

from ...config.cache import CACHE_VARIABLE, cache_folder
from ...config.secrets import scrub, secret_values
from ...errors import HarnessError
from ...machine import windows
from ...worker.inspection import ANSWER_PREFIX
from ...worker.linking import copy_with_links
from ...worker.wire.device import Inspection, InspectionRequest, ProviderChoice
from ...worker.wire.protocol import to_json
from ..route import ProviderSpec, Route
from .answer import NoAnswer, ask

WORKER_SCRIPT = Path(__file__).parents[2] / "worker" / "__main__.py"

WORKER_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # They would fill the output that errors quote.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONFAULTHANDLER": "1",  # So that a driver's crash leaves a trace in the output.
    "PYTHONUNBUFFERED": "1",
    "PYTHONUTF8": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_NOT_FOR_RUNTIMES = ("PYTEST_", "EDGE_HARNESS_")  # Left out, so they do not affect caching.


@dataclass(frozen=True)
class Interpreter:
    executable: str

    @property
    def is_foreign(self) -> bool:
        """Whether this is a Windows program on another OS, which psutil cannot see."""
        return self.executable.lower().endswith(".exe") and platform.system() != "Windows"

    def path_to(self, path: Path) -> str:
        """Return the path as this interpreter sees it.

        Symbolic links are not resolved, because the files beside a link and its target may differ.
        """
        return windows.to_windows_path(path) if self.is_foreign else str(path.absolute())

    def model_folder(self, folder: Path) -> Path:
        """Return a local folder with the files of `folder` that this interpreter can read.

        Windows cannot follow WSL's symbolic links, and the hub's cache is made of them.
        """
        if not (self.is_foreign and windows.in_wsl()):
            return folder
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return _without_links(folder, files) if any(map(Path.is_symlink, files)) else folder

    def reference_to(self, reference: str) -> str:
        """Return `file.py:name` with the path as this interpreter sees it. Other names stay."""
        file, _, name = reference.rpartition(":")
        return f"{self.path_to(Path(file))}:{name}" if file.endswith(".py") else reference

    @property
    def launch(self) -> list[str]:
        return [*(windows.launcher() if self.is_foreign else []), self.executable]

    def command(self, script: Path, *arguments: str) -> list[str]:
        return [*self.launch, self.path_to(script), *arguments]

    def environment(self, route_variables: Mapping[str, str]) -> dict[str, str]:
        variables = {**WORKER_VARIABLES, **route_variables}
        shared = windows.shared_variables(list(variables)) if self.is_foreign else {}
        return {**os.environ, **variables, **shared}

    def inspect(self, route: Route, provider_dir: str | None, timeout_s: float) -> Inspection:
        """Ask the interpreter for the route's devices."""
        spec = route.provider or ProviderSpec("cpu")
        try:
            provider = ProviderChoice(spec.name, {**spec.options}, self.folder_named(provider_dir))
            lister = spec.lister and self.reference_to(spec.lister)
            request = to_json(InspectionRequest(list(route.modules), provider, lister))
            command = tuple(self.command(WORKER_SCRIPT, "inspect"))
            variables = self.environment(route.variables).items()
            env = tuple(each for each in variables if not each[0].startswith(_NOT_FOR_RUNTIMES))
            answer = _ask(command, request, env, timeout_s)
        except TimeoutError:
            problem = f"it did not answer within --start-timeout ({timeout_s:g} s)"
            return Inspection(problem=problem, timed_out=True)
        except (OSError, ValueError, HarnessError) as error:
            return Inspection(problem=f"it cannot be started ({error})")
        problem = scrub(answer.problem or "", secret_values(route.env))
        return Inspection(answer.devices, problem or None)

    def folder_named(self, folder: str | None) -> str | None:
        """Convert a user's folder for this interpreter, unless it is already a Windows path."""
        if folder is None or PureWindowsPath(folder).drive:
            return folder
        return self.path_to(Path(folder))


def _without_links(folder: Path, files: list[Path]) -> Path:
    contents = [(str(it), str(it.resolve()), it.stat().st_mtime_ns) for it in files]
    copy = cache_folder() / "linked" / hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    try:
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=copy.parent) as staging:
                copy_with_links(folder, Path(staging, "copy"))
                Path(staging, "copy").rename(copy)
    except OSError as error:
        if not copy.exists():  # Another run may have made the copy first.
            raise HarnessError(
                f"Cannot copy {folder} for the Windows worker ({error}). "
                f"Free some disk space in {copy.parent}, or set {CACHE_VARIABLE}."
            ) from None
    return copy


@cache  # Device selection repeats the same request for each device.
def _ask(
    command: tuple[str, ...], request: str, env: tuple[tuple[str, str], ...], timeout_s: float
) -> Inspection:
    try:
        answer = ask(command, dict(env), request, ANSWER_PREFIX, timeout_s)
    except NoAnswer as error:
        return Inspection(problem=str(error))
    return msgspec.json.decode(answer, type=Inspection)
