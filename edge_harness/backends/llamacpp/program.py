"""Find or install llama-server."""

import os
import platform
import shutil
from collections.abc import Mapping
from pathlib import Path

from ...config.cache import cache_folder
from ...machine import laptop
from ...routes.route import Route
from ...routes.setup import building, nvidia_driver, run_installer, setup_refusal

VARIABLE = "EDGE_HARNESS_LLAMA_SERVER"

_NAME = "llama-server"
_INSTALLERS = ("micromamba", "mamba", "conda")
_CONDA_BUILDS = {"CPU": "cpu", "CUDA": "cuda", "Vulkan": "vulkan", "MTL": "mps"}
_OTHER_SOURCES = (
    "get llama-server from llama.cpp's releases on GitHub, from Homebrew or from winget, and "
    f"put it on the PATH or set {VARIABLE}"
)


class ProgramMissing(Exception):
    """There is no usable llama-server. The arguments are a message and a remedy."""


def require_system(spec: Route) -> None:
    """Raise ProgramMissing if the route has no build for this operating system."""
    if platform.system() not in spec.systems:
        systems = " or ".join(spec.systems).replace("Darwin", "macOS")
        raise ProgramMissing(f"it needs {systems}.", "Choose another llama.cpp route.")


def find_program(spec: Route) -> str:
    """Return the path of the route's llama-server, or raise ProgramMissing."""
    # Never fall back from a named program: the results would be attributed to the wrong one.
    if named := os.environ.get(VARIABLE) or spec.program:
        found = shutil.which(os.path.expanduser(named))
        if not found:
            raise ProgramMissing(f"{named} is not a program.", how_to_replace(spec))
    elif not (found := _installed(spec) or shutil.which(_NAME)):
        remedy = f'Run "edge-harness setup {spec.name}", or {_OTHER_SOURCES}.'
        raise ProgramMissing(f"{_NAME} was not found.", remedy)
    return str(Path(found).absolute())


def how_to_replace(spec: Route) -> str:
    """Return the remedy for a program that does not work."""
    if os.environ.get(VARIABLE):
        return f"Correct {VARIABLE}."
    if spec.program:
        return 'Correct "program" in the host profile.'
    return f'Run "edge-harness setup {spec.name}", or set {VARIABLE} to another build.'


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the program's environment. Options in the user's would change it unrecorded."""
    inherited = {name: it for name, it in os.environ.items() if not name.startswith("LLAMA_")}
    return inherited | dict(variables)


def install(spec: Route) -> str:
    """Install conda-forge's build for the route, unless it is there. Return the program's path."""
    assert spec.provider
    try:
        require_system(spec)
    except ProgramMissing as missing:
        raise setup_refusal(spec, *missing.args) from None
    folder = _folder(spec)
    with building(spec):
        if program := _installed(spec):
            return program
        shutil.rmtree(folder, ignore_errors=True)
        package = ("llama.cpp", "*", f"{_CONDA_BUILDS[spec.provider.name]}*")
        if laptop.is_attached():
            driver = nvidia_driver() if spec.vendor else None
            laptop.ask(
                "install_conda", spec=" ".join(package), folder=str(folder), nvidia_driver=driver
            )
        else:
            _install_with_conda(spec, "=".join(package), folder)
        (folder / "complete").touch()
        if not (program := _installed(spec)):
            raise setup_refusal(spec, f"the package has no {_NAME}.", f"Instead, {_OTHER_SOURCES}.")
        return program


def _install_with_conda(spec: Route, package: str, folder: Path) -> None:
    if not (installer := next(filter(None, map(shutil.which, _INSTALLERS)), None)):
        message = "setup needs micromamba, mamba or conda, and none is on the PATH."
        raise setup_refusal(spec, message, f"Install one of them, or {_OTHER_SOURCES}.")
    command = [installer, "create", "--yes", "--prefix", str(folder), "--override-channels"]
    command += ["--channel", "conda-forge", package]
    remedy = f"Check that this host can reach conda-forge, or {_OTHER_SOURCES}."
    run_installer(spec, Path(installer).stem, command, environment(spec.env), remedy)


def _folder(spec: Route) -> Path:
    """Return where `setup` installs. Routes that need the same build share the folder."""
    assert spec.provider
    return cache_folder() / "envs" / f"llama.cpp-{_CONDA_BUILDS[spec.provider.name]}"


def _installed(spec: Route) -> str | None:
    folder = _folder(spec)
    programs = folder / ("Library/bin" if platform.system() == "Windows" else "bin")
    return shutil.which(str(programs / _NAME)) if os.path.isfile(folder / "complete") else None
