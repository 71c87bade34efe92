"""Read the kernel's files under /proc and /sys. A missing file reads as empty."""

import re
from pathlib import Path

ROOT = Path("/")
"""The file system's root. Tests replace it with files recorded on another host."""

SYSFS = Path("/sys")


class Unreadable(Exception):
    """A sensor or a counter cannot be read. The message says why."""


def locate(path: str | Path) -> Path:
    return ROOT / path


def matching(pattern: str) -> list[Path]:
    try:
        return sorted(ROOT.glob(pattern))
    except OSError:
        return []


def read(path: str | Path) -> str:
    try:
        return locate(path).read_text(errors="replace").strip("\0 \n")
    except OSError:
        return ""


def numbers(path: str | Path) -> list[int]:
    """Return the numbers in the file. Skip "max" and -1, which mean no limit."""
    return [int(word) for word in read(path).split() if word.isdigit()]


def read_number(path: Path, base: int = 10) -> int | None:
    try:
        return int(read(path), base)
    except ValueError:
        return None


def required_number(path: Path, base: int = 10) -> int:
    """Return the number in a sensor's file. Raise Unreadable if the file has no number."""
    if (number := read_number(path, base)) is None:
        raise Unreadable(f"{path} cannot be read")
    return number


def entry(path: str | Path, name: str) -> str:
    """Return the value from the file's first `name: value` line, or "" if there is none."""
    found = re.search(rf"^{name}[ \t]*:[ \t]*(.*)$", read(path), re.MULTILINE)
    return found[1] if found else ""


def expand(ranges: str) -> set[int]:
    """Expand a range list such as 0-3,8 into a set of numbers."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return {each for first, last in pairs for each in range(int(first), int(last or first) + 1)}
