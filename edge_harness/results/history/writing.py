"""Adding records to the history, one JSON object a line. Nothing in it is ever rewritten."""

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
    """Fail before a run rather than after it."""
    # Under the usual name, a file without a record is a history whose first line was cut off.
    if path.suffix.lower() != ".jsonl" and os.path.isfile(path):
        try:
            next(read_history(path), None)
        except BadInput:
            raise BadInput(f"{path} holds something else. Name another --history.") from None
    with _opened(path):
        pass


def append(path: Path, record: Record) -> None:
    with _opened(path) as file:
        _write_line(file, to_json(record).decode())


def merge(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Append the lines that the history lacks, and say of each line whether it was new."""
    check_writable(path)
    with _opened(path) as file:
        known = {_identity(text) for _, text in read_history(path, must_hold_records=False)}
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
        if size % len(newline) or file.read() != newline:  # An earlier writer was cut off.
            line = bytes(-size % len(newline)) + newline + line
    try:
        while line:
            line = line[file.write(line) :]
    except OSError:
        with suppress(OSError):
            file.truncate(size)  # A full disk takes part of a line.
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
