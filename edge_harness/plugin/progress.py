"""Show progress while pytest captures the tests' output."""

import io
import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TextIO, cast

import pytest

from ..progress import ProgressDisplay
from .recording.items import case_of, is_built_in, kind_of, name_of

log = logging.getLogger(__name__)

# How long a criterion may show nothing, before the harness says that it is still running.
BAR_SILENCE_S = 1.0
LOG_SILENCE_S = 30.0
# A download or an export updates its own bar at least this often.
OTHER_BAR_S = 6.0


class _UncapturedTerminal(io.TextIOBase):
    """A stream to pytest's terminal that bypasses its capture, and starts on a new line."""

    encoding = "ascii"  # rich then draws its bar in characters that every console has.

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._terminal = config.pluginmanager.get_plugin("terminalreporter")
        self.may_follow_dots = True

    def isatty(self) -> bool:
        return bool(self._terminal and self._terminal.isatty)

    def write(self, text: str) -> int:
        if self._terminal and text:
            with (
                self._capture.global_and_fixture_disabled() if self._capture else nullcontext(),
                suppress(OSError),  # A closed pipe must not fail the test that logs.
            ):
                writer = self._config.get_terminal_writer()
                if self.may_follow_dots:
                    self._terminal.ensure_newline()
                    if writer.width_of_current_line:
                        writer.line()
                self.may_follow_dots = False
                writer.write(text, flush=True)
        return len(text)


class PytestProgress:
    """A pytest plugin that shows the library's log, and says which criterion is running."""

    def __init__(self, session: pytest.Session) -> None:
        self._stream = _UncapturedTerminal(session.config)
        self.display = ProgressDisplay(cast(TextIO, self._stream))
        self._items = session.items
        self._started_at = 0.0

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._started_at = time.monotonic()
        with self._during(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._during(item):
            return (yield)

    @contextmanager
    def _during(self, item: pytest.Item) -> Iterator[None]:
        """Show progress during one phase of a test. pytest prints between the phases."""
        ended = threading.Event()
        ticker = threading.Thread(target=self._tick, args=(item, ended), daemon=True)
        # Benchmarks log their own progress between measurements, and must not be disturbed.
        if ticks := case_of(item) and is_built_in(item) and kind_of(item) == "criterion":
            ticker.start()
        try:
            yield
        finally:
            ended.set()
            if ticks:
                ticker.join()
            self.display.clear_bar()

    def pytest_runtest_logstart(self) -> None:
        self._stream.may_follow_dots = True

    def pytest_runtest_logreport(self) -> None:
        self._stream.may_follow_dots = True

    def _tick(self, item: pytest.Item, ended: threading.Event) -> None:
        key, display = case_of(item), self.display
        progress = {"progress": (self._items.index(item), len(self._items))}
        own_at = display.shown_at
        while key and not ended.wait(BAR_SILENCE_S):
            now = time.monotonic()
            bar_silence_s = 0 if display.shown_at == own_at else OTHER_BAR_S
            if now - display.shown_at >= (bar_silence_s if display.has_bar else LOG_SILENCE_S):
                running = key.test_id, name_of(item), now - self._started_at
                log.info("%s: checking %s, %.0f s", *running, extra=progress)
                own_at = display.shown_at
