"""Report how far a search has come: as a bar on a terminal, and as a few lines in a log."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_BAR_S, _LINE_S = 0.2, 15.0


def counting(items: Sequence[T], what: str) -> Iterator[T]:
    """Yield the items, and log how many are done."""
    pause_s, reported_at = _BAR_S if sys.stderr.isatty() else _LINE_S, time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - reported_at >= pause_s:
            reported_at, progress = time.monotonic(), {"progress": (done, len(items))}
            log.info("%s: %d of %d", what, done, len(items), extra=progress)
        yield item


def announce(what: str) -> None:
    """Log the start of work whose length is unknown."""
    log.info("%s", what, extra={"progress": (0, None)})
