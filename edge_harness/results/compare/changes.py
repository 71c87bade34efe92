"""List the differences between the environments of two runs."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ..history.reading import as_object

# These keys change in every run and do not explain a regression.
_IGNORED = {"command", "power.battery_percent"}


class Difference(msgspec.Struct, frozen=True):
    key: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.key}: {self.before or 'none'} → {self.after or 'none'}"


def environment_differences(before: bytes, after: bytes) -> list[Difference]:
    return [] if before == after else list(differences(as_object(before), as_object(after)))


def differences(before: Any, after: Any, key: str = "") -> Iterator[Difference]:
    if before == after or key in _IGNORED:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for name in {**before, **after}:
            yield from differences(before.get(name), after.get(name), f"{key}.{name}".lstrip("."))
    # A worker that never started reports no versions. That is not a version change.
    elif key != "versions.runtime" or None not in (before, after):
        yield Difference(key, _text(before), _text(after))


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return msgspec.json.encode(value).decode()
