"""List the samples of --data, and read them from disk one at a time."""

import hashlib
import io
import logging
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from ...config.textfile import encoding_of
from ...errors import BadInput
from ...worker.inference.parts import text_to_array
from ...worker.wire.tensors import Tensors
from .metadata import METADATA_FILES, read_metadata

log = logging.getLogger(__name__)

_TABLES = (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods", ".numbers", ".parquet")
_MAX_LINE_CHARACTERS = 1 << 20
_NAMED = 50
_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class Sample:
    name: str
    """How a user finds the sample: its file's path in the folder, or its line."""
    label: str | None
    read: Callable[[], Tensors]
    """A function that reads the sample, and raises BadInput if it cannot."""


@dataclass
class Skipped:
    """The samples that could not be read."""

    count: int = 0
    first: list[dict[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        named = "; ".join(f"{it['name']} ({it['reason']})" for it in self.first[:3])
        return f"{self.count:,} unreadable, and left out: {named}{'; and more' * (self.count > 3)}"


def read_each(samples: Iterable[Sample], skipped: Skipped) -> Iterator[tuple[Sample, Tensors]]:
    """Yield each readable sample with its tensors, and add the others to `skipped`."""
    for sample in samples:
        try:
            tensors = sample.read()
        except BadInput as error:
            skipped.count += 1
            if len(skipped.first) < _NAMED:
                skipped.first.append({"name": sample.name, "reason": str(error)})
        else:
            yield sample, tensors


class Dataset(ABC):
    is_labelled = False

    def warn_of_unread_labels(self) -> None:  # noqa: B027 - most data has no such file
        """Say so if the samples have no labels, although a file beside them seems to give some."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select(self, indices: Sequence[int]) -> Iterator[Sample]:
        """Yield the samples at the indices, which are in ascending order."""

    def split(self, calibration: int, most: int | None) -> tuple[list[int], list[int]]:
        """Return the indices to calibrate on, and at most `most` others. The choice is seeded."""
        order = list(range(len(self)))
        random.Random(0).shuffle(order)
        end = len(order) - calibration
        return sorted(order[end:]), sorted(order[:end][:most])

    def fingerprint(self, indices: Sequence[int]) -> str:
        """Return a short text that changes with the names and labels of these samples."""
        digest = hashlib.sha256()
        for sample in self.select(indices):
            digest.update(ascii((sample.name, sample.label)).encode())
        return f"{len(indices)} samples ({digest.hexdigest()[:8]})"


class SampleFolder(Dataset):
    """The files of a folder and its subfolders, with the labels of a metadata file if it has one.

    `read` decodes a file. It raises BadInput with a short reason if it cannot.
    """

    def __init__(
        self,
        folder: Path,
        suffixes: Collection[str],
        read: Callable[[Path], Tensors],
        label_columns: Sequence[str] = ("label",),
    ) -> None:
        if not os.path.isdir(folder):
            raise BadInput(f"--data {folder} is not a folder. Give the folder of the samples.")
        self.folder, self._read = folder, read
        files = list(_list_files(folder))
        self.labels = _labels_in_metadata(folder, files, label_columns)
        """The label of each file, by its name. A task can fill this in from elsewhere."""
        self.has_metadata = bool(self.labels)
        samples = (it for it in files if PurePosixPath(it).suffix.lower() in suffixes)
        self.names = sorted({*samples, *self.labels})
        self._table = next((it for it in files if it.lower().endswith(_TABLES)), None)
        if not self.names:
            kinds = ", ".join(sorted(suffixes))
            raise BadInput(f"--data {folder} has no samples. They must be files in {kinds}.")

    @property
    def is_labelled(self) -> bool:  # type: ignore[override]
        return bool(self.labels)

    def warn_of_unread_labels(self) -> None:
        if self._table and not self.labels:
            remedy = "If it has the labels, save it as metadata.csv, with a file_name column."
            log.warning("The samples have no labels, and %s is not read. %s", self._table, remedy)

    def __len__(self) -> int:
        return len(self.names)

    def select(self, indices: Sequence[int]) -> Iterator[Sample]:
        for name in map(self.names.__getitem__, indices):
            yield Sample(name, self.labels.get(name), partial(self._read_named, name))

    def _read_named(self, name: str) -> Tensors:
        if self.labels and name not in self.labels:
            raise BadInput("it has no label, and other samples do")
        if not os.path.isfile(self.folder / name):
            raise BadInput("there is no such file")
        return self._read(self.folder / name)


class TextLines(Dataset):
    """A text file with one sample on each line that is not blank. A sample has the key "text"."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = sum(1 for _ in self._lines())
        if not self._count:
            raise BadInput(f"--data {path} is empty. Write one text on each line.")

    def __len__(self) -> int:
        return self._count

    def select(self, indices: Sequence[int]) -> Iterator[Sample]:
        wanted = set(indices)
        for index, (number, text) in enumerate(self._lines()):
            if index in wanted:
                name = f"line {number}: {text[:_SHOWN_CHARACTERS]}"
                yield Sample(name, None, partial(text_sample, text))

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self._path.open("rb") as raw:
                file = io.TextIOWrapper(raw, encoding_of(raw.peek(4)))
                lines = iter(partial(file.readline, _MAX_LINE_CHARACTERS), "")
                for number, line in enumerate(lines, 1):
                    if len(line) == _MAX_LINE_CHARACTERS:
                        problem = f"Line {number} of --data {self._path} is over 1 Mi characters."
                        raise BadInput(f"{problem} Write one text on each line.")
                    if text := line.removeprefix("\ufeff").strip():
                        yield number, text
        except OSError as error:
            problem = f"Cannot read --data {self._path} ({error.strerror})."
            raise BadInput(f"{problem} Give a text file with one text on each line.") from None
        except UnicodeError:
            raise BadInput(f"--data {self._path} is not UTF-8 text. Save it as UTF-8.") from None


def text_sample(text: object) -> Tensors:
    if not isinstance(text, str):
        raise BadInput(f"This model takes a text, not a {type(text).__name__}.")
    return {"text": text_to_array(text)}


def _list_files(folder: Path) -> Iterator[str]:
    """Yield the files in all subfolders. Hidden files, such as macOS's ._NAME, are strays."""

    def warn(error: OSError) -> None:
        log.warning("Cannot list %s (%s), so it is left out.", error.filename, error.strerror)

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=warn, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # A link can lead back up.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(it for it in folders if not it.startswith((".", "__MACOSX")))
        prefix = Path(parent).relative_to(folder)
        yield from ((prefix / it).as_posix() for it in sorted(files) if not it.startswith("."))


def _labels_in_metadata(folder: Path, files: list[str], columns: Sequence[str]) -> dict[str, str]:
    """Return the labels in each subfolder's metadata file. The hub has one for each split."""
    labels: dict[str, str] = {}
    for file in map(PurePosixPath, files):
        if file.name.lower() in METADATA_FILES:
            for name, label in read_metadata(folder / file, columns).items():
                labels.setdefault(str(file.parent / name), label)
    # macOS stores an accent apart from its letter, and a spreadsheet does not.
    on_disk = {normalize("NFC", it): it for it in files if not it.isascii()}
    return {on_disk.get(normalize("NFC", name), name): label for name, label in labels.items()}
