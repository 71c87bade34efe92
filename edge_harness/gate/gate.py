"""Wait until the machine is quiet, and keep watching it. The gate never stops anything."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from ..config.settings import Settings
from ..machine.osfiles import Unreadable
from ..routes.table import load_config
from ..sessions.activity import Activity
from ..sessions.session import Session
from .signals.opening import open_signals
from .signals.signal import Signal
from .window import NoWindow, Window

_log = logging.getLogger(__name__)

_REMIND_S = 15.0
_NO_LOAD_SIGNAL = "none of the load signals (server, cpu, gpu) could be watched"


class Gate:
    """The gate. A thread samples all the time, so quiet samples carry over between windows."""

    def __init__(
        self, settings: Settings, signals: Mapping[str, Signal], unwatched: Mapping[str, str]
    ) -> None:
        self.signals = signals
        self.window: Window | None = None
        """The latest window, which may never have opened."""
        self.settings, self._unwatched = settings, unwatched
        self.waited_s = 0.0
        """The total time spent waiting, for all windows so far."""
        self._quiet_samples = 0
        self._busy: dict[str, str] = {}
        self._is_open = False
        self._sampled = threading.Condition()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="edge-gate", daemon=True)
        self._watcher.start()

    @classmethod
    def start(cls, settings: Settings, loads_server: bool | None = None) -> Self:
        """Start a gate. `loads_server` is whether the work uses `settings.url`, if known."""
        return cls(settings, *open_signals(settings, loads_server))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def open(self, tolerated: tuple[str, ...] = (), entry_only: bool = False) -> Iterator[Window]:
        """Wait for a quiet machine and watch the block. Raises NoWindow at --window-timeout."""
        blind = {} if entry_only else {n: it.blind for n, it in self.signals.items() if it.blind}
        watched = [name for name in self.signals if name not in blind]
        unwatched = dict(self._unwatched)
        unwatched |= {name: f"watched only while waiting: {why}" for name, why in blind.items()}
        for signal in self.signals.values():
            unwatched |= signal.gaps()
        settings = self.settings
        window = Window(settings.poll, settings.confirm, watched, unwatched, tolerated, entry_only)
        self.window = window
        if not any(self.signals[name].shows_load for name in watched):
            window.reasons.append(_NO_LOAD_SIGNAL)
        with self._sampled:
            if not window.reasons:  # Without a load signal, waiting cannot make the window clean.
                self._wait(window)
            window.begin()
            self._is_open = not entry_only
        try:
            yield window
        finally:
            with self._sampled:
                if self._is_open:
                    self._sample(on_schedule=False)
                self._is_open = False

    def count_as_ours(self, session: Session) -> None:
        """Leave the session's requests out of the load on a watched server."""
        for signal in self.signals.values():
            signal.count_as_ours(session)

    @property
    def server_activity(self) -> Activity | None:
        """The watched server's counters at the latest sample."""
        return next((it.activity for it in self.signals.values() if it.activity), None)

    def sample_now(self) -> None:
        with self._sampled:
            self._sample(on_schedule=False)

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()

    def _wait(self, window: Window) -> None:
        needed, started = self.settings.confirm, time.monotonic()
        deadline = started + self.settings.window_timeout - self.waited_s
        shown: tuple[set[str] | None, float] = (None, started)
        try:
            while True:
                if self._quiet_samples >= needed:
                    self._sample(on_schedule=False)  # The last sample may be a poll interval old.
                    if self._quiet_samples >= needed:
                        return
                now = time.monotonic()
                if now >= deadline:
                    window.reasons += self._busy_reasons() or ["too few quiet samples"]
                    raise NoWindow(
                        f"No clean window within --window-timeout "
                        f"({self.settings.window_timeout:g} s): {self._describe_wait()}."
                    )
                busy_names = set(self._busy if self._quiet_samples < 2 else ())
                if shown[0] != busy_names or now - shown[1] >= _REMIND_S:
                    shown = (busy_names, now)
                    _log.info("Waiting for a clean window: %s", self._describe_wait())
                # On Windows, Ctrl-C does not end a wait.
                self._sampled.wait(min(0.5, deadline - now))
        finally:
            window.waited_s = round(time.monotonic() - started, 3)
            self.waited_s += window.waited_s

    def _busy_reasons(self) -> list[str]:
        return [f"{name}: {why}" for name, why in self._busy.items()]

    def _describe_wait(self) -> str:
        settings, last_busy = self.settings, "; ".join(self._busy_reasons())
        if last_busy and not self._quiet_samples:
            return last_busy
        count = f"{self._quiet_samples} of {settings.confirm} quiet samples"
        count += f", {settings.poll:g} s apart"
        return f"{count}, since {last_busy}" if last_busy else count

    def _watch(self) -> None:
        while not self._closing.wait(self.settings.poll):
            with self._sampled:
                self._sample(on_schedule=True)
                self._sampled.notify_all()

    def _sample(self, on_schedule: bool) -> None:
        """Sample every signal. An unscheduled sample can count as busy, but never as quiet."""
        busy = {}
        for name, signal in self.signals.items():
            try:
                reasons = signal.sample()
            except Exception as error:  # If this thread died, the window would stay clean.
                why = error if isinstance(error, Unreadable) else repr(error)
                reasons = [f"dropped out ({why})"]
            may_be_own_load = signal.blind and (self._is_open or not on_schedule)
            if reasons and not may_be_own_load:
                busy[name] = ", ".join(reasons)
        self._quiet_samples = 0 if busy else self._quiet_samples + on_schedule
        self._busy = busy or self._busy
        if self._is_open and self.window:
            self.window.add_sample(busy)


@contextmanager
def clean_window(engine: Session | None = None, /, **settings: object) -> Iterator[Window]:
    """Wait for a quiet machine and watch the block. Keywords are settings, as in `confirm=3`.

    A server's `engine` is watched, excluding its own requests. Raises NoWindow before the block, or
    DirtyWindow after it.
    """
    served = engine.route.settings if engine and engine.route.spec.backend.is_external else None
    addresses = {"url": served.url, "metrics_url": served.metrics_url} if served else {}
    loads_server = None if engine is None else served is not None
    with Gate.start(load_config(addresses | settings).settings, loads_server) as gate:
        if engine:
            gate.count_as_ours(engine)
        with gate.open() as window:
            yield window
    window.raise_if_dirty()
