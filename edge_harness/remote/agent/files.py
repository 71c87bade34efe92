"""List a folder's files and their digests. Both ends of an SSH connection use this."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

CHUNK_BYTES = 1 << 20

_NEVER_COPIED = re.compile(r"\..*|id_(rsa|ecdsa|ed25519).*|.*\.(pem|key|p12|pfx)", re.IGNORECASE)


def files_in(folder: Path) -> Iterator[str]:
    """Yield the relative names of the files, without hidden files (.git, .env) and key files."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = os.path.realpath(parent) not in seen  # A link may lead back to its parent.
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(it for it in folders if is_new and not it.startswith("."))
        for path in (Path(parent, it) for it in sorted(names) if not _NEVER_COPIED.fullmatch(it)):
            if is_new and os.path.isfile(path):
                yield path.relative_to(folder).as_posix()


class DigestCache:
    """The SHA-256 of files. A file is read again only if its size or its times have changed."""

    def __init__(self, path: Path) -> None:
        self._path, self._saving = path, threading.Lock()
        self._known: dict[str, list[Any]] = {}
        with suppress(OSError, ValueError):
            saved = json.loads(path.read_bytes())
            self._known = {name: it for name, it in saved.items() if os.path.exists(name)}

    def of_folder(self, folder: Path, names: list[str] | None) -> dict[str, str | None]:
        """Return the digest of each named file, or of all files. A missing file has None."""
        return {it: self._of(folder / it) for it in (files_in(folder) if names is None else names)}

    def remember(self, path: Path, digest: str) -> None:
        self._known[str(path)] = [_stamp(path), digest]

    def save(self) -> None:
        with self._saving, suppress(OSError):  # Without this file, the next run is only slower.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                json.dump(dict(self._known), file)
            Path(file.name).replace(self._path)

    def _of(self, path: Path) -> str | None:
        if not os.path.isfile(path):
            return None
        stamp = _stamp(path)
        if self._known.get(str(path), [None])[0] != stamp:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    digest.update(chunk)
            self._known[str(path)] = [stamp, digest.hexdigest()]
        return str(self._known[str(path)][1])


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
