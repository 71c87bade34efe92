"""Download packages for another host's platform, and keep each set as one archive in the cache.

The board never installs anything itself, so it needs no network, no pip and no compiler.
"""

import asyncio
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import filelock

from ..config.cache import cache_folder
from ..config.secrets import scrub, secret_values
from ..errors import Refusal, Refused
from ..routes.route import CUDA_13_DRIVER
from .board import short_digest

_PROCESSORS = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_CONDA_PLATFORMS = {
    ("Linux", "x86_64"): "linux-64",
    ("Linux", "aarch64"): "linux-aarch64",
    ("Darwin", "x86_64"): "osx-64",
    ("Darwin", "aarch64"): "osx-arm64",
    ("Windows", "x86_64"): "win-64",
    ("Windows", "aarch64"): "win-arm64",
}
_MANYLINUX_MINORS = (17, 28, *range(31, 41))  # The versions of glibc 2 that uv has a name for.
_OLDEST_MACOS = "14.0"  # ONNX Runtime's wheels need this.
_AUTO_TORCH = "--torch-backend=auto"


def cannot_install(message: str, remedy: str) -> Refused:
    return Refused(Refusal("route_unavailable", message, remedy))


@dataclass(frozen=True)
class BoardPython:
    """An interpreter on a board, as the agent describes it."""

    executable: str
    version: str
    system: str
    machine: str
    is_64_bit: bool
    libc: tuple[str, str]

    @property
    def minor_version(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def processor(self) -> str:
        processor = _PROCESSORS.get(self.machine.lower())
        if not (processor and self.is_64_bit and (self.system, processor) in _CONDA_PLATFORMS):
            bits = 64 if self.is_64_bit else 32
            raise cannot_install(
                f"The runtimes have no wheels for {bits}-bit {self.system} on {self.machine}.",
                "Use a 64-bit Linux, Windows or macOS, on x86-64 or Arm.",
            )
        return processor

    @property
    def uv_platform(self) -> str:
        if self.system != "Linux":
            system = "pc-windows-msvc" if self.system == "Windows" else "apple-darwin"
            return f"{self.processor}-{system}"
        if self.libc[0] != "glibc":
            return f"{self.processor}-unknown-linux-musl"
        own = int(self.libc[1].split(".")[1])
        minor = max((it for it in _MANYLINUX_MINORS if it <= own), default=_MANYLINUX_MINORS[0])
        return f"{self.processor}-manylinux_2_{minor}"


@dataclass(frozen=True)
class WheelSet:
    """The packages of one virtual environment."""

    requirements: Sequence[str]
    without_deps: Sequence[str] = ()
    uv_options: Sequence[str] = ()
    nvidia_driver: str | None = None
    """The board's driver, for which uv picks a build of PyTorch."""


def wheel_archive(wheels: WheelSet, python: BoardPython) -> Path:
    """Return an archive of the installed wheels, in this host's versions where those fit."""
    options = ["--python", sys.executable, "--python-version", python.version]
    options += ["--python-platform", python.uv_platform, "--only-binary=:all:", "--quiet"]
    # Without a driver's version, uv would look at this host's GPU.
    on_cpu = {} if wheels.nvidia_driver else {_AUTO_TORCH: "--torch-backend=cpu"}
    options += [on_cpu.get(option, option) for option in wheels.uv_options]
    env = {"MACOSX_DEPLOYMENT_TARGET": _OLDEST_MACOS, **os.environ}
    env |= {"UV_CUDA_DRIVER_VERSION": wheels.nvidia_driver} if wheels.nvidia_driver else {}

    def uv(folder: Path, *arguments: str) -> None:
        command = [sys.executable, "-m", "uv", "pip", *arguments, *options]
        done = subprocess.run(command, cwd=folder, env=env, input=b"", capture_output=True)
        if done.returncode:
            said = " ".join(scrub(done.stderr.decode(errors="replace"), secret_values()).split())
            raise cannot_install(
                f"Cannot get the wheels for Python {python.minor_version} on "
                f"{python.uv_platform}: {said:.600}\n",
                "Check that this host can reach the package index, or set UV_DEFAULT_INDEX.",
            )

    def install(target: Path) -> None:
        folder = target.parent
        (folder / "wanted.txt").write_text("\n".join(wheels.requirements))
        # uv prefers the versions that are already in its output file.
        own = {f"{it.name}=={it.version}" for it in metadata.distributions() if it.name}
        (folder / "chosen.txt").write_text("\n".join(sorted(own)))
        uv(folder, "compile", "wanted.txt", "--output-file=chosen.txt")
        alone = wheels.without_deps
        uv(folder, "install", f"--target={target}", "--no-deps", "-r", "chosen.txt", *alone)

    return _cached_archive(short_digest(wheels, python.minor_version, python.uv_platform), install)


def conda_archive(
    spec: str, python: BoardPython, prefix: str, nvidia_driver: str | None = None
) -> Path:
    """Return an archive of a conda-forge package, installed for the board's folder `prefix`."""
    import rattler  # A slow import, which most boards do not need.

    platform = _CONDA_PLATFORMS[python.system, python.processor]
    features = {
        "Linux": {"__unix": "0", "__linux": "4.18", f"__{python.libc[0]}": python.libc[1] or "0"},
        "Darwin": {"__unix": "0", "__osx": _OLDEST_MACOS},
        "Windows": {"__win": "10"},
    }[python.system] | {"__archspec": "1"}
    if (major := (nvidia_driver or "").partition(".")[0]).isdigit():
        features["__cuda"] = "13" if int(major) >= CUDA_13_DRIVER else "12"

    async def install(target: Path) -> None:
        virtual = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name),
                rattler.Version(version),
                rattler.BuildString(python.processor if name == "__archspec" else "0"),
            )
            for name, version in features.items()
        ]
        subdirs = [rattler.Subdir(platform), rattler.Subdir("noarch")]
        try:
            records = await rattler.solve(
                ["conda-forge"], [spec], platforms=subdirs, virtual_packages=virtual
            )
            await rattler.install(
                records,
                target,
                platform=subdirs[0],
                execute_link_scripts=False,
                show_progress=False,
                alternative_target_prefix=prefix,
            )
        except Exception as error:  # rattler's errors have no common base class.
            said = " ".join(scrub(str(error), secret_values()).split())
            raise cannot_install(
                f"Cannot get {spec} for {platform}: {said:.600}\n",
                "Check that this host can reach conda-forge, or install it on the board yourself.",
            ) from None

    key = short_digest(spec, platform, features, prefix)
    return _cached_archive(key, lambda target: asyncio.run(install(target)))


def _cached_archive(key: str, fill: Callable[[Path], None]) -> Path:
    archive = cache_folder() / "ssh" / "packages" / f"{key}.tar.gz"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(archive.with_suffix(".lock")):  # Boards of one kind share the archive.
        if not archive.exists():
            with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
                fill(content := Path(folder, "content"))
                with tarfile.open(Path(folder, "packed"), "w:gz", compresslevel=1) as packed:
                    packed.add(content, ".", filter=as_portable)
                Path(folder, "packed").replace(archive)
    return archive


def as_portable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Drop this host's owner, and let every file be run, since Windows has no such permission."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode, member.mtime = 0o755, int(member.mtime)
    return member
