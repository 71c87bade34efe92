"""Append records to the history, one JSON object per line. Existing lines never change."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import filelock

from ...config.textfile import encoding_of
from ...errors import BadInput
from ..record import Record, canonical, to_json
from .reading import read_history

_LOCK_TIMEOUT_S = 60


def check_writable(path: Path) -> None:
    """Raise BadInput if the history cannot be written, so that a run fails before it starts."""
    # A .jsonl file with no record is accepted: it may be a history with a truncated first line.
    if path.suffix.lower() != ".jsonl" and os.path.isfile(path):
        try:
            next(read_history(path), None)
        except BadInput:
            raise BadInput(f"{path} is not a history. Name another --history.") from None
    with _opened(path):
        pass


def append(path: Path, record: Record) -> None:
    with _opened(path) as file:
        _write_line(file, to_json(record).decode())


def merge(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Append the lines that the history lacks. Yield each line, and whether it was new."""
    check_writable(path)
    with _opened(path) as file:
        known = {_identity(text) for _, text in read_history(path, require_records=False)}
        for text in lines:
            identity = _identity(text)
            is_new = identity not in known
            if is_new:
                known.add(identity)
                _write_line(file, text.strip())
            yield text, is_new


def _identity(text: str) -> bytes:
    return hashlib.blake2b(canonical(text), digest_size=16).digest()


def _write_line(file: FileIO, text: str) -> None:
    file.seek(0)
    encoding = encoding_of(file.read(4))  # PowerShell may have saved it as UTF-16.
    newline = "\n".encode(encoding)
    line = text.encode(encoding) + newline
    if size := file.seek(0, os.SEEK_END):
        file.seek(max(0, size - len(newline)))
        if size % len(newline) or file.read() != newline:  # The last line is incomplete.
            line = bytes(-size % len(newline)) + newline + line
    try:
        while line:
            line = line[file.write(line) :]
    except OSError:
        with suppress(OSError):
            file.truncate(size)  # Remove the partial line that a full disk leaves.
        raise


@contextmanager
def _opened(path: Path) -> Iterator[FileIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(f"{os.path.realpath(path)}.lock", timeout=_LOCK_TIMEOUT_S)
        with path.open("a+b", buffering=0) as file, lock:
            yield file
            os.fsync(file.fileno())
    except OSError as error:
        raise BadInput(
            f"Cannot write the history {path} ({error.strerror or error}). "
            "Fix that, or name another file with --history."
        ) from None
