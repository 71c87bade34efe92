"""Install the harness, a Python that is new enough, and runtimes on a board, from this host."""

import hashlib
import io
import logging
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import msgspec
from packaging.requirements import Requirement

from ..errors import Refused
from ..plugin.collection import suite_folder
from ..routes.route import Wheels
from .agent.files import files_in
from .board import Board, short_digest
from .packages import BoardPython, WheelSet, as_portable, conda_archive, wheel_archive

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
_LAUNCHER = b"import edge_harness.__main__\n"
_EXTRAS = ("vision", "speech")


def describe_python(board: Board, python: str | None = None) -> BoardPython:
    return msgspec.convert(board.call("describe", python=python), BoardPython)


def install_harness(board: Board, own: BoardPython) -> list[str]:
    """Install what the board lacks, and return the command that runs the harness there."""
    python = own if own.minor_version in Wheels().pythons else _install_python(board, own)
    folder = f"{board.cache}/ssh/envs/{short_digest(_requirements(_EXTRAS), python)}"
    if not board.call("exists", path=folder):
        log.info("%s: installing the harness for Python %s", board.name, python.minor_version)
        try:
            install_wheels(board, WheelSet(_requirements(_EXTRAS)), python, folder)
        except Refused:  # Not every platform has wheels for reading audio.
            install_wheels(board, WheelSet(_requirements(("vision",))), python, folder)
    executable = "Scripts/python.exe" if python.system == "Windows" else "bin/python"
    # The board's PYTHONPATH and user packages are for its runtimes, and may be for another Python.
    return [f"{folder}/{executable}", "-E", "-s", "-u", "-Xutf8", _install_source(board)]


def install_wheels(board: Board, wheels: WheelSet, python: BoardPython, folder: str) -> None:
    _unpack(board, wheel_archive(wheels, python), folder, "the wheels", python.executable)


def install_conda(
    board: Board, spec: str, python: BoardPython, folder: str, driver: str | None = None
) -> None:
    name = spec.split()[0]
    _unpack(board, conda_archive(spec, python, folder, driver), folder, name)


def _install_python(board: Board, own: BoardPython) -> BoardPython:
    """Add a Python to the board's cache. JetPack 6 has only 3.10, which runs just the workers."""
    supported, here = Wheels().pythons, "{}.{}".format(*sys.version_info)
    version = here if here in supported else supported[-1]
    folder = f"{board.cache}/ssh/python-{version}"
    if not board.call("exists", path=folder):
        log.info("%s: has Python %s, so installing %s too", board.name, own.minor_version, version)
        install_conda(board, f"python {version}.*", own, folder)
    executable = "python.exe" if own.system == "Windows" else "bin/python"
    return describe_python(board, f"{folder}/{executable}")


def _requirements(extras: Sequence[str]) -> list[str]:
    listed = {
        it for each in metadata.distributions(name="edge-harness") for it in each.requires or ()
    }
    wanted = set()
    for requirement in map(Requirement, listed):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate({"extra": extra}) for extra in extras):
            wanted.add(str(requirement))
    return sorted(wanted)


def _install_source(board: Board) -> str:
    """Copy the harness that is running, however it was installed. Return its folder."""
    files = _source_files()
    digest = short_digest([(name, hashlib.sha256(it).digest()) for name, it in files.items()])
    folder = f"{board.cache}/ssh/harness/{digest}"
    if not board.call("exists", path=folder):
        with tempfile.TemporaryDirectory() as name:
            with tarfile.open(archive := Path(name, "harness.tar.gz"), "w:gz") as packed:
                for path, content in files.items():
                    (member := tarfile.TarInfo(path)).size = len(content)
                    packed.addfile(as_portable(member), io.BytesIO(content))
            _unpack(board, archive, folder, "the harness")
    return folder


def _source_files() -> dict[str, bytes]:
    folders = {"edge_harness": _PACKAGE}
    folders |= {
        f"edge_harness/suites/{it}": suite_folder(it) for it in ("acceptance", "benchmarks")
    }
    files = {
        f"{place}/{name}": (folder / name).read_bytes()
        for place, folder in folders.items()
        for name in files_in(folder)
        if "__pycache__" not in name
    }
    installed = metadata.distribution("edge-harness")
    info = f"edge_harness-{installed.version}.dist-info"
    heading = f"Metadata-Version: 2.1\nName: edge-harness\nVersion: {installed.version}\n"
    files[f"{info}/METADATA"] = heading.encode()
    files[f"{info}/entry_points.txt"] = (installed.read_text("entry_points.txt") or "").encode()
    return {**files, "__main__.py": _LAUNCHER}


def _unpack(board: Board, archive: Path, folder: str, what: str, python: str | None = None) -> None:
    board.send(archive.parent, [archive.name], board.scratch, what)
    board.call("unpack", archive=f"{board.scratch}/{archive.name}", folder=folder, python=python)
