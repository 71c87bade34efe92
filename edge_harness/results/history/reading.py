"""Read a history as a stream. Every complete record is read, even in a damaged file."""

import logging
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from ...errors import BadInput
from ..record import MAX_DEPTH, SCHEMA, Kind, Outcome, to_json, within_limits
from .salvage import read_chunks, salvage

T = TypeVar("T")

logger = logging.getLogger(__name__)

_NOTHING = msgspec.Raw(b"{}")
_CONFLICT_MARKERS = ("<<<<<<<", "|||||||", "=======", ">>>>>>>")
_MAX_LINES_BEFORE_A_RECORD = 1000


class Samples(msgspec.Struct, gc=False):
    unit: str
    better: Literal["higher", "lower"]
    values: list[float | None] | None = None
    definition: str | None = None


class RecordedWindow(msgspec.Struct, gc=False):
    clean: bool | None = None
    reasons: list[Any] | None = None


class Entry(msgspec.Struct, gc=False):
    """A record read from a history. Large fields stay raw JSON; decode them with `as_object`."""

    schema: Literal[1]
    kind: Kind
    run_id: str
    ts: datetime
    host: str
    route: str
    model: str | None
    name: str
    outcome: Outcome
    reason: str | None = None
    params: msgspec.Raw = _NOTHING
    metrics: dict[str, Samples | None] | None = None
    window: RecordedWindow | None = None
    evidence: msgspec.Raw = _NOTHING
    environment: msgspec.Raw = _NOTHING

    def __post_init__(self) -> None:
        if self.ts.tzinfo is None:
            self.ts = self.ts.replace(tzinfo=UTC)


decode_entry: Callable[[str], Entry] = msgspec.json.Decoder(Entry).decode


def read_history(path: Path, require_records: bool = True) -> Iterator[tuple[Entry, str]]:
    """Yield each record with its JSON text. Log a warning for each skipped line."""
    # Delay warnings until the first record, so that a file of the wrong type gets one clear error.
    delayed: list[str] | None = []
    for number, text in read_chunks(path):
        try:
            found, problem = [(decode_entry(text), text)], None
            if text.find("\n") not in (-1, len(text) - 1):
                found, problem = _recover(text)
        except (ValueError, RecursionError):
            found, problem = _recover(text)
        if problem:
            warning = f"{path}, line {number}: {problem}"
            if delayed is None:
                logger.warning(warning)
            elif len(delayed) < _MAX_LINES_BEFORE_A_RECORD:
                delayed.append(warning)
            else:
                raise _not_a_history(delayed[0])
        if found and delayed is not None:
            for warning in delayed:
                logger.warning(warning)
            delayed = None
        yield from found
    if delayed and require_records:
        raise _not_a_history(delayed[0])
    for warning in delayed or ():
        logger.warning(warning)


def evidence_of(entry: Entry, name: str, kind: type[T]) -> T | None:
    """Return the evidence of a record with this name, or None for any other record."""
    if entry.name != name:
        return None
    try:
        return msgspec.json.decode(entry.evidence, type=kind)
    except msgspec.ValidationError:  # A user's own test may have the same name.
        return None


def as_object(raw: msgspec.Raw | bytes) -> dict[str, Any]:
    """Decode a JSON object. Return an empty dict for anything else."""
    try:
        decoded = msgspec.json.decode(raw, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}
    text = bytes(raw)
    may_be_deep = text.count(b"{") + text.count(b"[") > MAX_DEPTH
    return within_limits(decoded) if may_be_deep else decoded


def _recover(text: str) -> tuple[list[tuple[Entry, str]], str | None]:
    """Return the valid records in damaged text, and a warning if anything was skipped."""
    if text.startswith(_CONFLICT_MARKERS):
        return [], "skipped a Git conflict marker."
    candidates, has_rest = salvage(text, lambda each: "run_id" in each and "kind" in each)
    found = []
    problem = "skipped text that is not a complete record." if has_rest else None
    for candidate in candidates:
        try:
            line = to_json(candidate).decode()
            found.append((decode_entry(line), line))
        except (ValueError, RecursionError) as error:
            is_newer = isinstance(schema := candidate.get("schema"), int) and schema > SCHEMA
            why = f"its schema is {schema}, so upgrade edge-harness" if is_newer else error
            problem = f"skipped a record: {why}."
    return found, problem


def _not_a_history(first_warning: str) -> BadInput:
    return BadInput(
        f"No record was found. {first_warning} Name a history file; "
        'for the results of another tool, use "edge-harness history import".'
    )
