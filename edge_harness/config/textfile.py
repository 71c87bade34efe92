"""Text files as editors and PowerShell really save them."""

import codecs
from pathlib import Path


def encoding_of(start: bytes) -> str:
    """The encoding of a text that begins with these bytes, and with ASCII if it has no BOM."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if start.startswith("\ufeff".encode(encoding)):
            return encoding
    if len(start) >= 2 and start[:2].count(0) == 1:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8"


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
        decoded = codecs.decode(data, encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save it as UTF-8") from None
    return decoded.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
