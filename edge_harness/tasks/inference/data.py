"""List the samples of --data, and read them from disk one at a time."""

import csv
import io
import json
import os
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from ...config.textfile import encoding_of, read_text
from ...errors import BadInput
from ...worker.inference.parts import text_to_array
from ...worker.wire.tensors import Tensors

_METADATA_FILES = ("metadata.csv", "metadata.jsonl")
_MAX_METADATA_BYTES = 256 << 20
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
        self.labels = _read_metadata(folder, label_columns)
        """The label of each file, by its name. A task can fill this in from elsewhere."""
        self.has_metadata = bool(self.labels)
        self.names = sorted({*_list_files(folder, suffixes), *self.labels})
        if not self.names:
            kinds = ", ".join(sorted(suffixes))
            raise BadInput(f"--data {folder} has no samples. They must be files in {kinds}.")

    @property
    def is_labelled(self) -> bool:  # type: ignore[override]
        return bool(self.labels)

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


def _list_files(folder: Path, suffixes: Collection[str]) -> Iterator[str]:
    """Yield the files with these suffixes. Hidden files, such as macOS's ._NAME, are strays."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # A link can lead back up.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(it for it in folders if not it.startswith((".", "__MACOSX")))
        for path in (Path(parent, it) for it in files if not it.startswith(".")):
            if path.suffix.lower() in suffixes:
                yield path.relative_to(folder).as_posix()


def _read_metadata(folder: Path, columns: Sequence[str]) -> dict[str, str]:
    """Return the labels in the hub's metadata.csv or metadata.jsonl, by file name."""
    paths = sorted(it for it in folder.glob("[Mm]*") if it.name.lower() in _METADATA_FILES)
    if not (path := next(filter(os.path.isfile, paths), None)):
        return {}
    labels: dict[str, str] = {}
    try:
        text = read_text(path, _MAX_METADATA_BYTES)
        for row in _csv_rows(text) if path.suffix.lower() == ".csv" else _json_rows(text):
            row = {str(key).strip().lower().replace(" ", "_"): value for key, value in row.items()}
            column = next((it for it in columns if it in row), None)
            if not column or not isinstance(name := row.get("file_name"), str):
                raise ValueError(f"a row has only {', '.join(row)}")
            file = PurePosixPath(name.strip().replace("\\", "/"))
            if file.is_absolute() or ".." in file.parts or ":" in str(file)[:2]:
                raise ValueError(f"{name} is outside the folder")
            value = "" if row[column] is None else row[column]
            label = value.strip() if isinstance(value, str) else json.dumps(value)
            if label and labels.setdefault(str(file), label) != label:
                raise ValueError(f"{name} has two labels")
        if not labels:
            raise ValueError("no row has a label")
    except (ValueError, RecursionError, csv.Error) as error:
        remedy = f"Each row needs a file_name and one of: {', '.join(columns)}."
        raise BadInput(f"Cannot use {path}: {error}. {remedy}") from None
    return labels


def _csv_rows(text: str) -> Iterator[dict[str, object]]:
    # A spreadsheet can have a title above the header.
    header = re.search(r"^.*file[_ ]name.*$", text, re.IGNORECASE | re.MULTILINE)
    if not header:
        raise ValueError("it has no header with file_name")
    separator, above = max(",;\t", key=header[0].count), text.count("\n", 0, header.start())
    table = io.StringIO(text[header.start() :])
    rows = csv.DictReader(table, delimiter=separator, skipinitialspace=True)
    for row in rows:
        if any(map(str.strip, row.get(None) or ())):
            line = above + rows.line_num
            raise ValueError(f'line {line} has too many columns; quote its "{separator}"')
        if any(
            str(it).strip() for key, it in row.items() if key and it
        ):  # An empty row has separators.
            yield {**row}


def _json_rows(text: str) -> Iterator[dict[str, object]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not a JSON object")
        if row:
            yield row
