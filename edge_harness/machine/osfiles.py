"""The kernel's small files under /proc and /sys. One that is absent reads as empty."""

import re
from pathlib import Path

ROOT = Path("/")
"""Tests point this at a recording of another host."""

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
    """The file's numbers. "max" and -1, which mean no limit, are left out."""
    return [int(word) for word in read(path).split() if word.isdigit()]


def read_number(path: Path, base: int = 10) -> int | None:
    try:
        return int(read(path), base)
    except ValueError:
        return None


def required_number(path: Path, base: int = 10) -> int:
    """Return the number in a sensor's file. Raise Unreadable if it has none."""
    if (number := read_number(path, base)) is None:
        raise Unreadable(f"{path} cannot be read")
    return number


def entry(path: str | Path, name: str) -> str:
    """The value of the first line that reads `name: value`."""
    found = re.search(rf"^{name}[ \t]*:[ \t]*(.*)$", read(path), re.MULTILINE)
    return found[1] if found else ""


def expand(ranges: str) -> set[int]:
    """The members of a list such as 0-3,8."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return {each for first, last in pairs for each in range(int(first), int(last or first) + 1)}
