"""Finding the whole JSON objects in a file that was torn, glued, merged or saved again."""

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
# Python's own encoder writes NaN for a figure that was not measured.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


def passages(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number. The lines of an indented document come as one passage."""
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
    """The wanted objects in a passage, and whether anything else had to be left out."""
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
    """Windows PowerShell's `>>` adds UTF-16 to a file whatever the file holds."""
    before, start, after = text.partition('{\0"\0')
    if not start:
        return text
    data = (start + after.removesuffix("\n")).encode(errors="surrogateescape")
    return before.removesuffix("\udcff\udcfe") + data.decode("utf-16-le", "ignore")


def _as_windows_text(text: str) -> str:
    """What is not UTF-8 is taken for the code page that Windows PowerShell saves in."""
    return text.encode(errors="surrogateescape").decode("cp1252")
