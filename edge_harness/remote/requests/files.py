"""Read the hub for a board, and find the laptop's copy of a folder that a board names."""

import base64
import glob
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...config.cache import cache_folder
from ...errors import Refused
from ...models import hub
from ...models.files import Folder, ModelFiles, unreadable
from ..board import Board


class FileRequests:
    """The hub's token stays here, and a board gets a model's weights only if it loads them."""

    def __init__(self, board: Board, end: ExitStack) -> None:
        self._board = board
        self._repos: dict[int, ModelFiles] = {}
        self._streams: dict[tuple[int, str], Iterator[bytes]] = {}
        # The system's temporary folder may be RAM.
        (parent := cache_folder() / "ssh" / "scratch").mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
        self.scratch = Path(end.enter_context(scratch))

    def handlers(self) -> list[Callable[..., Any]]:
        return [
            *(self.hub_open, self.hub_config, self.hub_path, self.hub_fetch, self.hub_read),
            *(self.hub_size, self.hub_digest, self.hub_bytes_by_type),
        ]

    def model_files(self, place: dict[str, Any], names: list[str] | None = None) -> ModelFiles:
        """Return the files that `for_laptop` described on the board."""
        if "repo" in place:
            for name in names or ():
                self._having(place["repo"], name)
            return self._repos[place["repo"]]
        return Folder(self.local_copy(place["folder"], names))

    def local_copy(self, folder: str, names: list[str] | None = None) -> Path:
        """Return a local folder with the same files. Fetch them only if there is no such folder."""
        board, name = self._board, folder.replace("\\", "/").rpartition("/")[2]
        digests = board.digests_in(folder, names)
        # An export has the same name on both hosts, up to its key.
        exports = (cache_folder() / "exports").glob(f"{glob.escape(name.rpartition('-')[0])}-*")
        for candidate in filter(None, [board.source_of(folder), *exports]):
            if board.is_copy(candidate, digests):
                return candidate
        copy = Path(tempfile.mkdtemp(dir=self.scratch))
        for file in digests:
            board.fetch(f"{folder}/{file}", copy / file)
        return copy

    def hub_open(self, repo: str, needs_weights: bool | None) -> dict[str, Any]:
        """Open a repository. With `needs_weights` None, its list of files must be complete."""
        if needs_weights is not None:
            files = hub.open_hub_model(repo, needs_weights)
        else:
            try:
                files = hub.open_listed_repo(repo)
            except Refused:
                if not (cached := hub.cached_repo(repo)):
                    raise
                files = cached
        self._repos[id(files)] = files
        listed = files.listed  # type: ignore[attr-defined]
        return {"number": id(files), "revision": files.revision, "listed": list(listed)}

    def hub_config(self, repo: str) -> dict[str, Any]:
        return hub.read_config(repo)

    def hub_path(self, repo: int, file: str) -> str:
        path = self._having(repo, file).path(file)
        self._board.send(path.parent, [path.name], self._board.mirrored(path.parent))
        return self._board.mirrored(path)

    def hub_fetch(self, repo: int) -> str:
        folder = Folder(self._repos[repo].fetch())
        there = self._board.mirrored(folder.folder)
        self._board.send(folder.folder, folder.checkpoint_files(), there, self._repos[repo].name)
        return there

    def hub_read(self, repo: int, file: str, from_start: bool) -> str:
        """Return the file's next chunk, in Base64."""
        if from_start:
            self._streams[repo, file] = self._having(repo, file).stream(file)
        return base64.b64encode(next(self._streams[repo, file], b"")).decode()

    def hub_size(self, repo: int, file: str) -> int:
        return self._having(repo, file).size(file)

    def hub_digest(self, repo: int, file: str) -> str:
        return self._having(repo, file).digest(file)

    def hub_bytes_by_type(self, repo: int, file: str) -> Counter[str]:
        return self._having(repo, file).bytes_by_type(file)

    def _having(self, repo: int, file: str) -> ModelFiles:
        files = self._repos[repo]
        if Path(file).anchor or ".." in Path(file).parts or not files.has(file):
            raise unreadable(f"{files.name} has no {file}.", "Check the model's name.")
        return files
