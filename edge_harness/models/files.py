"""A model's files, in a folder or on the hub. Weights are downloaded only by `fetch`."""

import hashlib
import json
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import msgspec

from ..config.textfile import read_text
from ..errors import Refusal, Refused

# zipfile raises RuntimeError for an encrypted archive or an unsupported compression method.
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".bin", ".jinja", ".model", "merges.txt")
_MAX_TEXT_BYTES = 128 << 20
CHUNK_BYTES = 1 << 20
_LFS_POINTER = b"version https://git-lfs"


def unreadable(message: str, remedy: str = "Download or save the model again.") -> Refused:
    """Return the error for a model file that cannot be read."""
    return Refused(Refusal("config_unreadable", message, remedy))


class _Tensor(msgspec.Struct, gc=False):
    """A safetensors header entry. `__metadata__` has neither field, so it counts as empty."""

    dtype: str = ""
    data_offsets: tuple[int, int] = (0, 0)


_HEADER = msgspec.json.Decoder(dict[str, _Tensor | None])


class ModelFiles(ABC):
    name: str
    """The hub id or the folder."""
    revision: str | None = None
    _selected: list[str] | None = None

    def select(self, name: str, weight_files: list[str]) -> Self:
        """Stand for one of the models in a folder or repository, and return these files."""
        self.name, self._selected = name, weight_files
        return self

    @abstractmethod
    def has(self, file: str) -> bool: ...

    @abstractmethod
    def path(self, file: str) -> Path:
        """Return the local path of one of the model's files, downloading the file if needed."""

    @abstractmethod
    def bytes_by_type(self, file: str) -> Counter[str]:
        """Return the bytes per data type in a safetensors file, reading only its header."""

    @abstractmethod
    def size(self, file: str) -> int: ...

    @abstractmethod
    def digest(self, file: str) -> str:
        """Return the file's SHA-256."""

    @abstractmethod
    def fetch(self) -> Path:
        """Return a local folder with the complete checkpoint, downloading it if needed."""

    @abstractmethod
    def has_gguf(self) -> bool: ...

    def stream(self, file: str) -> Generator[bytes, None, None]:
        """Yield the file in chunks. Only the chunks that the caller takes are read."""
        with self.path(file).open("rb") as content:
            while chunk := content.read(CHUNK_BYTES):
                yield chunk

    def identity(self) -> object:
        """Return JSON that changes whenever the checkpoint does."""
        return [self.name, self.revision]

    def text(self, file: str) -> str:
        if not self.has(file):
            raise unreadable(f"{self.name} has no {file}.", "Check that --model names a model.")
        try:
            return read_text(self.path(file), _MAX_TEXT_BYTES)
        except ValueError as error:
            raise unreadable(f"Cannot use {file} of {self.name}: {error}.") from None

    def json(self, file: str) -> dict[str, Any]:
        try:
            document = json.loads(self.text(file))
        except (ValueError, RecursionError) as error:
            raise unreadable(f"{file} of {self.name} is not valid JSON ({error}).") from None
        if not isinstance(document, dict):
            raise unreadable(f"{file} of {self.name} is not a JSON object.")
        return document

    def optional_json(self, file: str) -> dict[str, Any]:
        return self.json(file) if self.has(file) else {}

    def weight_index(self) -> str | None:
        """Return the file that a loader opens first: the weight file or the shard index."""
        return next(filter(self.has, _WEIGHTS), None)

    def weight_files(self) -> list[str]:
        """Return the weight files that a loader reads. Copies in other formats are left out."""
        if self._selected:
            return self._selected
        index = self.weight_index()
        if not index or not index.endswith(".json"):
            return [index] if index else []
        shards = self.json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise unreadable(f"{index} of {self.name} lists no weights.")
        files = sorted(set(map(str, shards.values())))
        for file in files:
            if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
                raise unreadable(f"{index} of {self.name} names {file}, outside its folder.")
        return files


class Folder(ModelFiles):
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.name = str(self.folder)

    def has(self, file: str) -> bool:
        return os.path.isfile(self.folder / file)

    def path(self, file: str) -> Path:
        return self.folder / file

    def fetch(self) -> Path:
        return self.folder

    def has_gguf(self) -> bool:
        return any(self.folder.glob("*.gguf"))

    def identity(self) -> object:
        if self.revision:  # The folder is in the hub's cache.
            return super().identity()
        # A copy or an unpacked archive can keep a file's mtime, but never its ctime.
        stats = {name: self.path(name).stat() for name in self.checkpoint_files()}
        return {name: [it.st_size, it.st_mtime_ns, it.st_ctime_ns] for name, it in stats.items()}

    def checkpoint_files(self) -> list[str]:
        """Return the files that a loader may read, including shards in subfolders."""
        names = {it.name for it in self.folder.iterdir() if it.name.endswith(_CHECKPOINT_SUFFIXES)}
        return sorted(filter(self.has, names.union(self.weight_files())))

    def size(self, file: str) -> int:
        check_real_file(self.path(file), at_least=1)
        return self.path(file).stat().st_size

    def digest(self, file: str) -> str:
        with self.path(file).open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    def bytes_by_type(self, file: str) -> Counter[str]:
        path = self.path(file)
        check_real_file(path)
        try:
            with path.open("rb") as weights:
                length = int.from_bytes(weights.read(8), "little")
                header = _HEADER.decode(weights.read(min(length, _MAX_TEXT_BYTES)))
        except (ValueError, RecursionError, msgspec.MsgspecError):
            raise unreadable(f"{path} is not a safetensors file.") from None
        found = sum_bytes_by_type(header.values())
        check_real_file(path, at_least=8 + length + found.total())
        return found


def sum_bytes_by_type(tensors: Iterable[Any]) -> Counter[str]:
    found: Counter[str] = Counter()
    for tensor in filter(None, tensors):
        start, end = tensor.data_offsets
        found[tensor.dtype] += end - start
    return +found


def check_real_file(path: Path, at_least: int = 0) -> None:
    """Raise Refused if a weight file is missing, truncated or only a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise unreadable(f"{path} cannot be read ({error.strerror}).") from None
    if start == _LFS_POINTER:
        raise unreadable(f"{path} is a Git LFS pointer, not weights.", 'Run "git lfs pull" there.')
    if (size := path.stat().st_size) < at_least:
        raise unreadable(f"{path} is truncated: it has {size:,} of {at_least:,} bytes.")
