"""Add a board's finished records to the local history, including those of a run that was cut."""

import json
import logging
import tempfile
from contextlib import suppress
from pathlib import Path

from ..config.cache import cache_folder
from ..errors import BadInput
from ..results.history import writing
from ..results.history.reading import read_history
from ..results.record import to_json
from ..results.wording import counted
from .board import Board, short_digest

log = logging.getLogger(__name__)


def history_on(board: Board, history: Path) -> str:
    """Return the board's file for the records that belong in this local history."""
    note = _note_path(name := short_digest(str(history)))
    note.parent.mkdir(parents=True, exist_ok=True)
    if not note.exists():
        note.write_text(json.dumps(str(history)))
    return f"{board.records}/{name}.jsonl"


def fetch_records(board: Board, default: Path, origin: str = "") -> None:
    """Add the new records to the history that their run named, or else to `default`."""
    for name, (text, end) in board.call("new_records", folder=board.records).items():
        history = default
        with suppress(OSError, ValueError):
            named = Path(json.loads(_note_path(name).read_bytes()))
            history = named if named.parent.is_dir() else default
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, "fetched.jsonl")).write_text(text, "utf-8", newline="")
            records = (json.loads(line) for _, line in read_history(copy, require_records=False))
            lines = [to_json(board.with_local_paths(record)).decode() for record in records]
        # If the connection is lost between these two steps, the next merge skips the duplicates.
        try:
            added = sum(is_new for _, is_new in writing.merge(history, lines))
        except BadInput as error:
            if history == default:
                raise
            log.warning("%s: keeps the records of an earlier run for now. %s", board.name, error)
            continue
        board.call("mark_fetched", folder=board.records, name=name, end=end)
        if added:
            log.info("%s: added %s%s to %s", board.name, counted(added, "record"), origin, history)


def _note_path(name: str) -> Path:
    return cache_folder() / "ssh" / "histories" / f"{Path(name).name}.json"
