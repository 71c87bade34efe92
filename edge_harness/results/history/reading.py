"""Reading a history as a stream. Every whole record is read, whatever lies around it."""

import logging
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from ...errors import BadInput
from ..record import SCHEMA, Kind, Outcome, to_json
from .salvage import passages, salvage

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
    """A record as it is read. Its bulky parts stay undecoded until `as_object` is asked."""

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


def read_history(path: Path, must_hold_records: bool = True) -> Iterator[tuple[Entry, str]]:
    """Each record with its JSON. A warning names each line that is skipped."""
    # Warnings wait for the first record, so that a file of another kind gets one clear error.
    waiting: list[str] | None = []
    for number, text in passages(path):
        try:
            found, problem = [(decode_entry(text), text)], None
            if text.find("\n") not in (-1, len(text) - 1):
                found, problem = _recover(text)
        except (ValueError, RecursionError):
            found, problem = _recover(text)
        if problem:
            warning = f"{path}, line {number}: {problem}"
            if waiting is None:
                logger.warning(warning)
            elif len(waiting) < _MAX_LINES_BEFORE_A_RECORD:
                waiting.append(warning)
            else:
                raise _not_a_history(waiting[0])
        if found and waiting is not None:
            for warning in waiting:
                logger.warning(warning)
            waiting = None
        yield from found
    if waiting and must_hold_records:
        raise _not_a_history(waiting[0])
    for warning in waiting or ():
        logger.warning(warning)


def as_object(raw: msgspec.Raw | bytes) -> dict[str, Any]:
    """Empty for whatever is not a JSON object."""
    try:
        return msgspec.json.decode(raw, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def _recover(text: str) -> tuple[list[tuple[Entry, str]], str | None]:
    if text.startswith(_CONFLICT_MARKERS):
        return [], "skipped a Git conflict marker."
    candidates, has_rest = salvage(text, lambda each: "run_id" in each and "kind" in each)
    found = []
    problem = "skipped text that is not a whole record." if has_rest else None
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
        f"No record was found. {first_warning} Name a history; "
        'for the results of llama-benchy or mjolnir, use "edge-harness history import".'
    )
