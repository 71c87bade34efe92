"""Under --ssh, a hub repository that the board reads through the laptop."""

import base64
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ..machine import laptop
from .files import Folder, ModelFiles


class LaptopRepo(ModelFiles):
    def __init__(self, repo: str, needs_weights: bool | None = None) -> None:
        opened = laptop.ask("hub_open", repo=repo, needs_weights=needs_weights)
        self.name, self.revision, self.number = repo, opened["revision"], opened["number"]
        self.listed = set(opened["listed"])

    def has(self, file: str) -> bool:
        return file in self.listed

    def has_gguf(self) -> bool:
        return any(file.endswith(".gguf") for file in self.listed)

    def path(self, file: str) -> Path:
        return Path(self._ask("hub_path", file=file))

    def fetch(self) -> Path:
        return Path(self._ask("hub_fetch"))

    def bytes_by_type(self, file: str) -> Counter[str]:
        return Counter(self._ask("hub_bytes_by_type", file=file))

    def size(self, file: str) -> int:
        return int(self._ask("hub_size", file=file))

    def digest(self, file: str) -> str:
        return str(self._ask("hub_digest", file=file))

    def stream(self, file: str) -> Generator[bytes, None, None]:
        from_start = True
        while chunk := self._ask("hub_read", file=file, from_start=from_start):
            from_start = False
            yield base64.b64decode(chunk)

    def _ask(self, request: str, **arguments: Any) -> Any:
        return laptop.ask(request, repo=self.number, **arguments)


def for_laptop(files: ModelFiles) -> dict[str, Any]:
    """Return the description from which the laptop finds its own copy of the files."""
    if isinstance(files, LaptopRepo):
        return {"repo": files.number}
    assert isinstance(files, Folder)
    return {"folder": str(files.folder)}
