"""Standard streams that survive a closed pipe or a full disk, so that a run keeps its records."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

from ..tables import escape_controls


class SafeStream:
    """A text stream that drops its output after a write error, and keeps that error."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # Python gives None for a closed descriptor.
        self.error: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):  # A model's text may not fit a console's encoding.
            stream.reconfigure(errors="replace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def finish(self) -> None:
        """Flush the stream. After an error, also stop Python's own flush at exit from failing."""
        self.flush()
        if self.error:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def _attempt(self, operation: Callable[[], object]) -> None:
        if not self.error:
            try:
                operation()
            except OSError as error:
                self.error = error


class EscapingStream(SafeStream):
    """A text stream that shows control characters as text, so that they cannot steer a terminal."""

    def write(self, text: str) -> int:
        super().write(escape_controls(text))
        return len(text)
