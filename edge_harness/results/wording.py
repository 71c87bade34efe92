"""Format numbers, times and test names, for both the terminal and the report."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import PureWindowsPath
from typing import Any

_SHORT_NAMES = {
    "prompt_tokens": "prompt",
    "gen_tokens": "gen",
    "context_tokens": "context",
    "concurrency": "concurrency",
}
_SELF_EXPLAINED = ("variant", "backend", "config", "image", "dtype", "device", "stages")
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")


def describe_model(model: str, params: Mapping[str, Any]) -> str:
    """Return the last part of a model's name, followed by its precision if that is known."""
    return f"{PureWindowsPath(model).name or model} {precision_of(params)}".strip()


def precision_of(params: Mapping[str, Any]) -> str:
    dtype = params.get("dtype")
    return "" if dtype in (None, "unknown") else str(dtype)


def describe_test(name: str, workload: Mapping[str, Any]) -> str:
    return ": ".join(filter(None, [name, describe_workload(workload)]))


def describe_workload(workload: Mapping[str, Any]) -> str:
    """Describe what a test asked of the model. The task is omitted: the model implies it."""
    keys = [key for key in {**_SHORT_NAMES, **workload} if key in workload and key != "task"]
    return ", ".join(f"{_SHORT_NAMES.get(key, key)} {workload[key]}" for key in keys)


def describe_setup(setup: Mapping[str, Any]) -> str:
    """Describe how a model was served. Emulation is omitted, because it has its own label."""
    words = []
    for key, value in setup.items():
        if key != "emulated" and value is not None and value is not False:
            name = key.replace("_", " ")
            is_bare = key in _SELF_EXPLAINED
            words.append(str(value) if is_bare else name if value is True else f"{name} {value}")
    return ", ".join(words)


def number(value: float) -> str:
    """Format a number with three significant digits, or as an integer from 1,000 up."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:#.3g}".removesuffix(".")


def change(ratio: float) -> str:
    """Format a ratio as a change, such as +5.0%."""
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"{number(ratio)}x"


def when(time: datetime) -> str:
    with suppress(OverflowError):  # In year 1 or 9999, the time in UTC may be out of range.
        time = time.astimezone(UTC)
    return f"{time:%d %b %Y, %H:%M}".lstrip("0")


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 run" or "2 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(text: str, limit: int = 300) -> str:
    """Return the text on one line, without terminal control characters, cut to `limit`."""
    return clipped(_UNPRINTABLE.sub(" ", text).strip(), limit)


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
