"""Show the library's log on a command's standard error, with a live bar on a terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..results.wording import one_line
from ..tables import as_message


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_message(super().format(record))


@contextmanager
def showing_progress() -> Iterator[None]:
    """Print each log record as a line.

    On a terminal, a record with `extra={"progress": (done, total)}` updates a bar instead, which
    stays until the next ordinary record. A total of None means that it is unknown.
    """
    logger, handler = logging.getLogger("edge_harness"), logging.StreamHandler()
    console = Console(file=handler.stream, force_terminal=handler.stream.isatty())
    live = Live(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)

    def needs_a_line(record: logging.LogRecord) -> bool:
        if not (console.is_interactive and (progress := getattr(record, "progress", None))):
            live.stop()
            return True
        (done, total), row = progress, Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(total, done, width=20), Text(one_line(record.getMessage())))
        live.update(row)
        live.start(refresh=True)
        return False

    handler.setFormatter(_EscapingFormatter())
    handler.addFilter(needs_a_line)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        live.stop()
