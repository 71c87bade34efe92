"""Write the files that a command produces: reports and the --json result."""

import errno
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import BadInput

_UNFINISHED = {"error": {"code": "unfinished", "message": "The command has not finished."}}
_CANNOT_RENAME = (errno.EACCES, errno.EPERM, errno.EBUSY)


def replace_file(path: Path, text: str) -> None:
    """Replace the file's content atomically, so that a failed write leaves the old content."""
    data = text.encode(errors="replace")
    path.parent.mkdir(parents=True, exist_ok=True)
    if _is_stream(path):
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".edge-harness-{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                path.open("ab").close()  # Fail on a read-only file. A rename would not.
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        path.write_bytes(data)  # The folder is read-only, or a container mounts only this file.
    finally:
        with suppress(OSError):
            temporary.unlink()


class JsonTarget:
    """The destination of --json: a file, or "-" for standard output."""

    def __init__(self, name: str) -> None:
        """Check that the file can be written, before a long run starts."""
        self.name, self._path = name, None if name == "-" else Path(name)
        try:
            if self._path and _contains_other_data(self._path):
                raise BadInput(
                    f"--json takes the file to write, and {name} contains other data. "
                    'Name another file, or pass "--json -".'
                )
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.open("ab").close()
        except (OSError, ValueError) as error:
            raise self._cannot_write(error) from None

    @property
    def has_content(self) -> bool:
        return bool(self._path and self._path.stat().st_size)

    def is_among(self, paths: Iterable[object]) -> bool:
        """Return whether one of the values is a path to this file."""
        names = (each for each in paths if isinstance(each, str | Path) and os.path.isfile(each))
        return bool(self._path and any(map(self._path.samefile, names)))

    def mark_unfinished(self) -> None:
        """Replace an earlier result, which would look current if this process were killed."""
        if self._path and not _is_stream(self._path):
            self._write_text(json.dumps(_UNFINISHED, indent=2))

    def write(self, document: dict[str, Any]) -> None:
        from ..results.record import to_json

        # ASCII output can be printed in any console encoding.
        self._write_text(json.dumps(json.loads(to_json(document)), indent=2))

    def _write_text(self, text: str) -> None:
        if not self._path:
            print(text, flush=True)
            return
        try:
            replace_file(self._path, text + "\n")
        except OSError as error:
            with suppress(OSError):
                os.truncate(self._path, 0)  # An empty file is safer than an earlier PASS.
            raise self._cannot_write(error) from None

    def _cannot_write(self, error: Exception) -> BadInput:
        return BadInput(f"Cannot write --json {self.name} ({error}). Name another file.")


def _is_stream(path: Path) -> bool:
    """Return whether the path is a pipe, a device or an open descriptor such as /dev/stdout."""
    is_descriptor = path.parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
    return is_descriptor or (path.exists() and not path.is_file())


def _contains_other_data(path: Path) -> bool:
    """Return whether the file contains something other than a result, such as a graph."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.readline(16).strip()
    is_history = start.startswith(b'{"schema"')
    return is_history or (path.suffix.lower() != ".json" and start not in (b"", b"{"))
