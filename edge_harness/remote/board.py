"""A connected board's files: where this host's files go there, and copying in both directions."""

import hashlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from ..config.cache import cache_folder
from ..config.values import format_size
from ..results.wording import counted
from .agent.files import CHUNK_BYTES, DigestCache
from .agent.link import AgentLink, CallFailed

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_S = 10


def short_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]


class Board:
    """A host with a running agent. Its paths are strings, with forward slashes on Windows too."""

    def __init__(self, name: str, link: AgentLink, digests: DigestCache) -> None:
        self.name, self.call, self._digests = name, link.call, digests
        places = link.call("places")
        self.cache: str = places["cache"]
        self.scratch: str = places["scratch"]
        self.profile: str = places["profile"]
        """The host profile in the board's home folder, or an empty one."""
        laptop = _laptop_id()
        self.records = f"{self.cache}/ssh/records/{laptop}"
        self._mirror = f"{self.cache}/ssh/files/{laptop}"
        self._sending = threading.Lock()
        self._sent_from: set[Path] = set()

    def mirrored(self, path: Path) -> str:
        """Return the place of a local path on the board. Relative paths keep their meaning."""
        anchor, *parts = Path(os.path.abspath(path)).parts  # noqa: PTH100 - links are kept
        drive = [anchor.strip(":\\").replace("\\", "#")] if os.name == "nt" else []
        return "/".join([self._mirror, *drive, *parts])

    def original(self, path: str) -> Path | None:
        """Return the local path that `mirrored` turned into this one, if there is one."""
        path = path.replace("\\", "/") if PureWindowsPath(self._mirror).drive else path
        if not path.startswith(f"{self._mirror}/"):
            return None
        rest = path.removeprefix(self._mirror)
        if os.name != "nt":
            return Path(rest)
        drive, _, rest = rest[1:].partition("/")
        return Path(f"{drive}:/" if len(drive) == 1 else f"//{drive.replace('#', '/')}/", rest)

    def source_of(self, folder: str) -> Path | None:
        """Return the local folder whose files this command sent there. A board may use no other."""
        local = (path := self.original(folder)) and Path(os.path.normpath(path))
        return local if local in self._sent_from else None

    def with_local_paths(self, data: Any) -> Any:
        """Return JSON data in which each copy of a local file has its local path again."""
        if isinstance(data, dict):
            return {key: self.with_local_paths(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self.with_local_paths, data))
        return str(self.original(data) or self.shortened(data)) if isinstance(data, str) else data

    def shortened(self, text: str) -> str:
        """Drop the board's part of each copy's path in a message. The rest is the local path."""
        return text.replace(f"{self._mirror}/", "/")

    def send(
        self,
        folder: Path,
        names: Sequence[str] | None,
        to: str,
        what: str = "",
        is_quiet: bool = False,
    ) -> None:
        """Make the board's folder `to` equal to `folder`, in the named files or in all of them."""
        wanted = self._digests.of_folder(folder, None if names is None else list(names))
        with self._sending:
            self._sent_from |= {(folder / name).parent for name in wanted}
            if needed := self.call("compare", folder=to, wanted=wanted, is_whole=names is None):
                total = sum((folder / name).stat().st_size for name in needed)
                what = what or (needed[0] if len(needed) == 1 else counted(len(needed), "file"))
                size = f" ({format_size(total)})" if total >= CHUNK_BYTES else ""
                level = logging.DEBUG if is_quiet else logging.INFO
                log.log(level, "%s: sending %s%s", self.name, what, size)
                self._write(_pieces(folder, {it: wanted[it] for it in needed}, to), total)

    def digests_in(self, folder: str, names: Sequence[str] | None) -> dict[str, str]:
        """Return the digests of the files that the board has, of those named or of all."""
        found = self.call("list_files", folder=folder, names=names)
        for name in [*found, *(names or ())]:
            path = PureWindowsPath(name)
            if path.anchor or ".." in path.parts:
                raise CallFailed(f"the file {name} is outside its folder")
            # The agent lists no hidden file, and one in .git could run code here.
            if any(it.startswith(".") for it in path.parts) if names is None else name not in names:
                raise CallFailed(f"the file {name} was not asked for")
        return {name: digest for name, digest in found.items() if digest}

    def is_copy(self, folder: Path, digests: dict[str, str]) -> bool:
        """Return whether a local folder has all of these files."""
        return bool(digests) and self._digests.of_folder(folder, list(digests)) == digests

    def read(self, path: str) -> Iterator[bytes]:
        offset = 0
        while chunk := self.call("read", path=path, offset=offset):
            offset += len(chunk)
            yield chunk

    def fetch(self, path: str, to: Path) -> None:
        """Copy a file from the board. An earlier file stays until the copy is complete."""
        to.parent.mkdir(parents=True, exist_ok=True)
        partial = to.with_name(f".edge-harness-{os.urandom(4).hex()}.tmp")
        try:
            with partial.open("xb") as file:
                file.writelines(self.read(path))
            partial.replace(to)
        finally:
            partial.unlink(missing_ok=True)

    def _write(self, pieces: Iterator[tuple[dict[str, Any], bytes]], total: int) -> None:
        """Send the pieces in batches, so that a small file does not cost a round trip."""
        batch, data, done, shown_at = [], bytearray(), 0, time.monotonic()
        for piece, chunk in pieces:
            batch.append({**piece, "start": len(data), "end": len(data) + len(chunk)})
            data += chunk
            if len(data) >= CHUNK_BYTES:
                self.call("write", pieces=batch, data=data)
                batch, data, done = [], bytearray(), done + len(data)
                if time.monotonic() - shown_at > _PROGRESS_INTERVAL_S:
                    shown_at, sizes = time.monotonic(), map(format_size, (done, total))
                    log.info("%s:   %s of %s", self.name, *sizes)
        self.call("write", pieces=batch, data=data)


def _laptop_id() -> str:
    """Return this user's name on boards. It is kept, as a hostname can change with the network."""
    path, first = cache_folder() / "ssh" / "id", short_digest(Path.home(), socket.gethostname())
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.write_text(first)
    return path.read_text().strip() or first


def _pieces(
    folder: Path, digests: dict[str, str | None], to: str
) -> Iterator[tuple[dict[str, Any], bytes]]:
    for name, digest in digests.items():
        path = f"{to}/{name}"
        with (folder / name).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield {"path": path}, chunk
        is_program = os.access(folder / name, os.X_OK)
        yield {"path": path, "digest": digest, "is_program": is_program}, b""
