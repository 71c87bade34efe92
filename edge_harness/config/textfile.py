"""Text files as editors and PowerShell really save them."""

import json
from pathlib import Path

# A space in the BOM's place keeps the byte order in the encoding's name, which appending needs.
_BOM_TO_SPACE = bytes.maketrans(b"\xff\xfe", b" \0")


def encoding_of(start: bytes) -> str:
    """Return the encoding of a text that begins with these bytes: a BOM, or ASCII."""
    start = start[:4].replace(bytes(4), b"")  # A power cut leaves zeros, which are not UTF-32.
    return json.detect_encoding(start.translate(_BOM_TO_SPACE).ljust(4)).removesuffix("-sig")


def read_text(path: Path, limit: int) -> str:
    """The file's text, without a BOM and with plain newlines. ValueError says why not."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None
    if len(data) > limit:
        raise ValueError(f"it is larger than {limit >> 20} MiB")
    try:
        decoded = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save it as UTF-8") from None
    return decoded.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
