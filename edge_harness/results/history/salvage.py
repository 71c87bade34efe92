"""Find the complete JSON objects in a truncated, concatenated, merged or re-encoded file."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...config.textfile import encoding_of
from ...errors import BadInput

_MAX_LINE = 64 << 20
_MAX_BROKEN_OBJECTS = 200
_OBJECT_START = re.compile(r'\{\s*"')
_BETWEEN_OBJECTS = " \t\r\n\0\ufeff\x1a\x1e,[]"
_UNDECODED = re.compile("[\udc80-\udcff]")
# Python's json module writes NaN for a value that was not measured. Read it as null.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


def read_chunks(path: Path) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) for each line. An indented JSON document counts as one line."""
    block: list[str] = []
    start = 0
    for number, line in enumerate(_lines(path), 1):
        if block:
            if line[0] in " \t\n}]":
                block.append(line)
                continue
            yield start, "".join(block)
            block = []
        if len(line) < 8 and line.strip() in ("{", "[", "[{"):
            start, block = number, [line]
        else:
            yield number, line
    if block:
        yield start, "".join(block)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = encoding_of(file.peek(4))
            errors = "surrogateescape" if encoding == "utf-8" else "replace"
            text = io.TextIOWrapper(file, encoding, errors)
            line = text.readline(_MAX_LINE).removeprefix("\ufeff")
            while line:
                if len(line) >= _MAX_LINE - 1:
                    raise BadInput(f"{path} has a line over {_MAX_LINE >> 20} MiB. Check the file.")
                yield line
                line = text.readline(_MAX_LINE)
    except OSError as error:
        raise BadInput(f"Cannot read {path} ({error.strerror}). Check the path.") from None


def salvage(text: str, wanted: Callable[[dict[str, Any]], bool]) -> tuple[list[Any], bool]:
    """Return the wanted JSON objects in the text, and whether any other text was skipped."""
    text = _undo_appended_utf16(text)
    found, rest = [], []
    taken = position = broken = 0
    while broken < _MAX_BROKEN_OBJECTS and (match := _OBJECT_START.search(text, position)):
        position = match.end()
        try:
            candidate, end = _DECODER.raw_decode(text, match.start())
            if not wanted(candidate):
                continue
            if _UNDECODED.search(text, match.start(), end):
                candidate = _DECODER.decode(_as_windows_text(text[match.start() : end]))
        except (ValueError, RecursionError):
            broken += 1
            continue
        found.append(candidate)
        rest.append(text[taken : match.start()])
        taken = position = end
    return found, bool("".join([*rest, text[taken:]]).strip(_BETWEEN_OBJECTS))


def _undo_appended_utf16(text: str) -> str:
    """Decode UTF-16 text that Windows PowerShell's `>>` appended to a UTF-8 file."""
    before, start, after = text.partition('{\0"\0')
    if not start:
        return text
    data = (start + after.removesuffix("\n")).encode(errors="surrogateescape")
    return before.removesuffix("\udcff\udcfe") + data.decode("utf-16-le", "ignore")


def _as_windows_text(text: str) -> str:
    """Decode non-UTF-8 text as cp1252, the code page that Windows PowerShell saves in."""
    return text.encode(errors="surrogateescape").decode("cp1252")
