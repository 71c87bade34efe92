"""Show the library's log: with a live bar on a terminal, and as plain lines anywhere else."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from .tables import as_line, as_message


class ProgressDisplay(logging.Handler):
    """A log handler that prints each record as a line.

    On a terminal, a record with `extra={"progress": (done, total)}` updates a bar instead, which
    stays until the next ordinary record. A total of None means that it is unknown.
    """

    def __init__(self, stream: TextIO) -> None:
        super().__init__(logging.INFO)
        self._stream = stream
        console = Console(file=stream, force_terminal=stream.isatty())
        self._live = Live(
            console=console,
            auto_refresh=False,  # A refreshing thread would disturb measurements.
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.has_bar = console.is_interactive
        self.shown_at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.shown_at = time.monotonic()
        if self.has_bar and (progress := getattr(record, "progress", None)):
            (done, total), row = progress, Table.grid(padding=(0, 2))
            row.add_row(ProgressBar(total, done, width=20), Text(as_line(record.getMessage())))
            self._live.start()
            self._live.update(row, refresh=True)
        else:
            self.clear_bar()
            print(as_message(record.getMessage()), file=self._stream, flush=True)

    def clear_bar(self) -> None:
        self._live.stop()

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Show the library's log until the block ends."""
        logger = logging.getLogger("edge_harness")
        logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
            self.clear_bar()
