"""Read text files in the encodings that editors and PowerShell use."""

import json
from pathlib import Path

# Replacing the BOM with a space makes the detected name include the byte order. Appending needs it.
_BOM_TO_SPACE = bytes.maketrans(b"\xff\xfe", b" \0")


def encoding_of(start: bytes) -> str:
    """Return a text's encoding from its first bytes, which must be a BOM or ASCII."""
    start = start[:4].replace(bytes(4), b"")  # A power cut leaves zeros, which are not UTF-32.
    return json.detect_encoding(start.translate(_BOM_TO_SPACE).ljust(4)).removesuffix("-sig")


def read_text(path: Path, limit: int) -> str:
    """Return the file's text without a BOM and with LF line ends. Raise ValueError on failure."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"the file cannot be read ({error.strerror})") from None
    if len(data) > limit:
        raise ValueError(f"the file is larger than {limit >> 20} MiB")
    try:
        decoded = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return decoded.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
