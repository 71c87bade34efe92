"""Parsers for a setting's value, which may be text from a command line or any TOML value.

Each parser raises ValueError with a phrase that completes the sentence "The value must be ...".
"""

import difflib
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known word, or lists all known words."""
    known = list(known)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(known)}."


def text(value: object) -> str:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("non-empty text")
    return str(value)


def path(value: object) -> Path:
    try:
        return Path(text(value)).expanduser().absolute()
    except (ValueError, RuntimeError):
        raise ValueError("a path") from None


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def whole_number(low: int, high: int = 2**31 - 1) -> Callable[[object], int]:
    def parse(value: object) -> int:
        digits = str(value).strip()
        if not (re.fullmatch(r"[0-9]{1,18}", digits) and low <= int(digits) <= high):
            raise ValueError(f"a whole number from {low} to {high:,}")
        return int(digits)

    return parse


def number(low: float, high: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        try:
            parsed = float(str(value))
        except ValueError:
            parsed = math.nan
        if not low <= parsed <= high:
            raise ValueError(f"a number from {low:g} to {high:,.0f}")
        return parsed

    return parse


seconds = number(0.001, 1_000_000)


def share(value: object) -> float:
    """Parse 5%, 5 or 0.05 into 0.05. A bare number from 1 up is a percentage."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = 0
    fraction = number / 100 if text.endswith("%") or number >= 1 else number
    if not 0 < fraction < 1:
        raise ValueError("a value between 0 and 100%, as in 5% or 0.05")
    return fraction


def size(value: object) -> int:
    """Parse a size such as 8GiB or 500MB into bytes."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match or not float(match[1]):
        raise ValueError("a size such as 8GiB or 500MB")
    amount, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return math.ceil(float(amount) * math.pow(1024 if binary else 1000, power))


def format_size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return parse


def list_of(parse_item: Callable[[object], str]) -> Callable[[object], tuple[str, ...]]:
    """Return a parser for a list or comma-separated text. The parser drops duplicates."""

    def parse(value: object) -> tuple[str, ...]:
        parts = [part.strip() for item in _items(value) for part in text(item).split(",")]
        return tuple(dict.fromkeys(parse_item(part) for part in parts if part))

    return parse


def some_of(parse_item: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    """Return a parser like `list_of` that needs at least one item and also accepts numbers."""

    def parse(value: object) -> tuple[T, ...]:
        parts = [part.strip() for item in _items(value) for part in str(item).split(",")]
        return tuple(dict.fromkeys(map(parse_item, [*filter(None, parts)] or [""])))

    return parse


def pairs(value: object) -> dict[str, str]:
    """Parse KEY=VALUE items, or a TOML table of scalar values, into a dictionary."""
    if isinstance(value, dict):
        found = list(value.items())
    else:
        found = [tuple(str(item).split("=", 1)) for item in _items(value)]
    for pair in found:
        is_plain = len(pair) == 2 and pair[0] and not isinstance(pair[1], dict | list)
        if not is_plain or "\\x00" in str(pair):
            raise ValueError("KEY=VALUE pairs")
    return {key: str(item).lower() if isinstance(item, bool) else str(item) for key, item in found}


def _items(value: object) -> Iterable[object]:
    return value if isinstance(value, list | tuple) else [value]
