"""The agent's work on the board's disk. Whatever it writes appears only when it is complete."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import tarfile
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from .files import CHUNK_BYTES, DigestCache, files_in


class Storage:
    def __init__(self, home: Path) -> None:
        (home / "scratch").mkdir(parents=True, exist_ok=True)
        self.scratch = Path(tempfile.mkdtemp(dir=home / "scratch"))
        """The folder of this connection's unfinished files. The agent removes it at its exit."""
        self.digests = DigestCache(home / "digests.json")
        self._arriving: dict[str, Any] = {}
        self._using_scratch = threading.Lock()

    def close(self) -> None:
        self._using_scratch.acquire()  # For good, so that no half-removed file is put in place.
        self.digests.save()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def remove(self, path: str) -> None:
        if os.path.isdir(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            Path(path).unlink()

    def list_files(self, folder: str, names: list[str] | None) -> dict[str, str | None]:
        return self.digests.of_folder(Path(folder), names)

    def compare(self, folder: str, wanted: dict[str, str | None], is_whole: bool) -> list[str]:
        """Remove the files that are not wanted, and return the names that must be sent."""
        if os.path.isfile(folder):
            self.remove(folder)
        others = [it for it in files_in(Path(folder)) if it not in wanted] if is_whole else []
        for name in [*others, *(name for name, digest in wanted.items() if not digest)]:
            self.remove(f"{folder}/{name}")
            with suppress(OSError):  # An empty folder would still count as a class of pictures.
                os.removedirs(Path(folder, name).parent)
        Path(folder).mkdir(parents=True, exist_ok=True)
        present = self.list_files(folder, list(wanted))
        return [name for name, digest in wanted.items() if present[name] != digest]

    def write(self, pieces: list[dict[str, Any]], data: bytes) -> None:
        """Append each piece of `data` to its file. The last piece of a file has its digest."""
        with self._using_scratch:
            for piece in pieces:
                self._append(Path(piece["path"]), data[piece["start"] : piece["end"]], piece)

    def _append(self, path: Path, part: bytes, piece: dict[str, Any]) -> None:
        partial = self.scratch / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        self._arriving.setdefault(partial.name, hashlib.sha256()).update(part)
        with partial.open("ab") as file:
            file.write(part)
            if "digest" not in piece:
                return
            if file.tell() > CHUNK_BYTES:  # Otherwise the disk is still busy during the run.
                os.fsync(file.fileno())
        if self._arriving.pop(partial.name).hexdigest() != piece["digest"]:
            partial.unlink()
            raise ValueError(f"{path.name} changed while it was being sent")
        partial.chmod(0o755 if piece["is_program"] else 0o644)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.remove(str(path))
        shutil.move(str(partial), path)
        self.digests.remember(path, piece["digest"])

    def read(self, path: str, offset: int) -> bytes:
        with Path(path).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def unpack(self, archive: str, folder: str, python: str | None) -> None:
        """Make `folder` from the archive. With `python`, it is a virtual environment."""
        with self._using_scratch:
            self._unpack(archive, folder, python)

    def _unpack(self, archive: str, folder: str, python: str | None) -> None:
        staging = target = Path(tempfile.mkdtemp(dir=self.scratch))
        if python:  # Debian and JetPack leave pip's installer out of Python.
            output_of(python, "-I", "-m", "venv", "--without-pip", str(staging))
            target = next(staging.glob("[Ll]ib/**/site-packages"))
        with tarfile.open(archive) as members:
            members.extraction_filter = lambda member, _: member  # The laptop made the archive.
            members.extractall(target)
        Path(archive).unlink()
        Path(folder).parent.mkdir(parents=True, exist_ok=True)
        try:
            staging.rename(folder)
        except OSError:
            if not os.path.isdir(folder):  # Another connection may have finished first.
                raise

    def new_records(self, folder: str) -> dict[str, tuple[str, int]]:
        """Return each history's whole lines that were not fetched yet, and where they end."""
        found = {}
        for history in sorted(Path(folder).glob("*.jsonl")):
            start = 0
            with suppress(OSError, ValueError):
                start = int(history.with_suffix(".fetched").read_text())
            with history.open("rb") as file:
                start = file.seek(start if start <= history.stat().st_size else 0)
                rest = file.read()
            if lines := rest[: rest.rfind(b"\n") + 1]:
                found[history.stem] = lines.decode(errors="replace"), start + len(lines)
        return found

    def mark_fetched(self, folder: str, name: str, end: int) -> None:
        Path(folder, f"{name}.fetched").write_text(str(end))


def output_of(*command: str) -> str:
    done = subprocess.run(command, input=b"", capture_output=True)
    if done.returncode:
        problem = (done.stdout + done.stderr).decode(errors="replace").strip()[-300:]
        raise OSError(f"{command[0]} failed: {problem}")
    return done.stdout.decode()
