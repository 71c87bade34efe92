"""The period in which a measurement ran, and what disturbed it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..errors import ExitStatus, HarnessError
from ..machine.laptop import now

_SAMPLES_KEPT = 100
_NOT_RECORDED = ("on_dirty", "_opened_s", "busy_signals")


class NoWindow(HarnessError):
    """The machine did not become quiet in time."""

    code = "no_window"


class DirtyWindow(HarnessError):
    """Something else used the machine during a measurement, or that could not be ruled out."""

    code = "dirty_window"
    exit_status = ExitStatus.FAILED


@dataclass(eq=False)
class Window:
    """The record of one watched period. The gate updates it while the window is open."""

    poll_s: float
    confirm: int
    watched: list[str]
    unwatched: dict[str, str]
    """The signals that could not be watched, each with the reason."""
    tolerated: tuple[str, ...] = ()
    """Signals that are recorded but keep the window clean, because their effect is measured."""
    entry_only: bool = False
    """Whether the gate stopped watching when the window opened."""
    opened_at: str | None = None
    waited_s: float = 0.0
    duration_s: float = 0.0
    samples: int = 0
    reasons: list[str] = field(default_factory=list)
    """The reasons why the window is not clean: the first reason from each busy signal."""
    dirty_samples: list[dict[str, Any]] = field(default_factory=list)
    on_dirty: Callable[[], object] = lambda: None
    """A callback, run on the watcher thread when a sample makes the window dirty."""
    _opened_s: float = 0.0
    busy_signals: list[str] = field(default_factory=list)
    """The names of the signals that made the open window dirty."""

    @property
    def clean(self) -> bool:
        return self.opened_at is not None and not self.reasons

    @property
    def was_disturbed(self) -> bool:
        """Whether a watched signal was busy, in which case another attempt may succeed."""
        return any(signal in self.watched for signal in self.busy_signals)

    def begin(self) -> None:
        self.opened_at = now().isoformat(timespec="seconds")
        self._opened_s = time.monotonic()

    def add_sample(self, busy: dict[str, str]) -> None:
        """Record a sample. `busy` has a reason for each signal that was not quiet."""
        self.samples += 1
        self.duration_s = round(time.monotonic() - self._opened_s, 3)
        if busy and len(self.dirty_samples) < _SAMPLES_KEPT:
            self.dirty_samples.append({"at_s": self.duration_s, "busy": busy})
        if new := [it for it in busy if it not in (*self.busy_signals, *self.tolerated)]:
            self.busy_signals += new
            self.reasons += [f"{signal}: {busy[signal]}" for signal in new]
            self.on_dirty()

    def raise_if_dirty(self, after: str = "") -> None:
        if not self.clean:
            raise DirtyWindow(f"The window was not clean{after}: {'; '.join(self.reasons)}.")

    def to_json(self) -> dict[str, Any]:
        fields = {name: it for name, it in vars(self).items() if name not in _NOT_RECORDED}
        return {"clean": self.clean, **fields}

    def __str__(self) -> str:
        unwatched = f"; unwatched: {', '.join(self.unwatched)}" if self.unwatched else ""
        return f"watched: {', '.join(self.watched) or 'nothing'}{unwatched}"
