"""Run a test that uses `edge_window` inside the gate, and retry it after a disturbance."""

import asyncio
import contextlib
import copy
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import pytest

from ...errors import Unverified
from ...gate.gate import Gate
from ...gate.window import Window
from ...sessions.text import TextEngine
from ..recording.notes import Notes

_log = logging.getLogger(__name__)


class GatedTest:
    """A replacement for a test's `runtest`. The gate watches the test body, not its fixtures."""

    def __init__(self, item: pytest.Function, notes: Notes) -> None:
        self._item, self._notes = item, notes
        self._body, self._run_once = item.obj, item.runtest
        self._benchmark: Any = item.funcargs.get("benchmark")
        self._unused_benchmark = copy.copy(self._benchmark)  # The fixture can run only once.

    def __call__(self) -> None:
        try:
            if isinstance(gate := self._item.funcargs["edge_window"], Gate):
                self._run_until_clean(gate)
            else:
                self._run_once()
        finally:
            self._item.obj = self._body
            self._record_timings()
        if self._benchmark and self._benchmark.disabled:
            raise Unverified("pytest-benchmark is disabled, so nothing was timed. Enable it.")

    def _run_until_clean(self, gate: Gate) -> None:
        for engine in {*map(self._item.funcargs.get, ("edge_engine", "edge_model"))}:
            if isinstance(engine, TextEngine):
                gate.count_as_ours(engine)
        evidence = dict(self._notes.evidence)
        earlier: list[list[str]] = []
        marker = self._item.get_closest_marker("edge_benchmark")
        tolerated = tuple(marker.kwargs.get("tolerates", ())) if marker else ()
        # A retry needs a fresh `benchmark`, which only a direct argument of the test can receive.
        can_repeat = not self._benchmark or "benchmark" in inspect.signature(self._body).parameters
        attempts = 1 + gate.settings.retries * can_repeat
        for attempt in range(1, attempts + 1):
            try:
                with gate.open(tolerated) as window:
                    self._notes.evidence, self._notes.metrics = dict(evidence), {}
                    self._notes.samples = {}
                    self._attempt(window)
            except AssertionError:
                if window.clean:  # In a dirty window, the disturbance may have caused the failure.
                    raise
            finally:
                assert gate.window
                self._notes.window = {**gate.window.to_json(), "earlier_attempts": earlier.copy()}
                if not gate.window.clean:
                    self._discard_timings()
            if attempt == attempts or not window.was_disturbed:
                window.raise_if_dirty(f" in {attempt} attempts" if attempt > 1 else "")
                return
            earlier.append(window.reasons)
            _log.info(
                "The window was dirty, so the test is repeated: %s", "; ".join(window.reasons)
            )
            self._benchmark = copy.copy(self._unused_benchmark)

    def _attempt(self, window: Window) -> None:
        if self._benchmark:
            self._item.funcargs["benchmark"] = self._benchmark
        if inspect.iscoroutinefunction(self._body):
            self._item.obj = _cancelled_when_dirty(self._body, window)
        self._run_once()

    def _discard_timings(self) -> None:
        """Remove a dirty window's timings from pytest-benchmark, so they are never a baseline."""
        if self._benchmark and self._benchmark.stats:
            self._record_timings()
            self._benchmark.has_error = True
            self._benchmark.stats.stats.data.clear()

    def _record_timings(self) -> None:
        if self._benchmark and self._benchmark.stats:
            timings = self._benchmark.stats.stats.data
            self._notes.metric("time_s", timings, unit="s", better="lower")
            self._notes(self._benchmark.extra_info)


def _cancelled_when_dirty(
    body: Callable[..., Awaitable[None]], window: Window
) -> Callable[..., Awaitable[None]]:
    """Wrap an async test so that it is cancelled as soon as the window is disturbed."""

    @functools.wraps(body)
    async def interruptible(*arguments: object, **fixtures: object) -> None:
        loop, scope = asyncio.get_running_loop(), asyncio.timeout(None)

        def interrupt() -> None:
            with contextlib.suppress(RuntimeError):  # The test has already ended, or is ending.
                scope.reschedule(0)

        try:
            async with scope:
                window.on_dirty = lambda: loop.call_soon_threadsafe(interrupt)
                if window.was_disturbed:
                    interrupt()
                await body(*arguments, **fixtures)
        except TimeoutError:
            if not scope.expired():
                raise

    return interruptible
