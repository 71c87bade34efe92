"""Run a constant load for minutes, to find thermal throttling and memory leaks."""

import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from ..config.values import format_size
from ..machine.osfiles import Unreadable
from ..machine.processes import ProcessTree
from ..machine.sensors import Sensor, find_clock, find_thermometer
from ..sessions.text import TextEngine
from .batches import Sender
from .speeds import Batch
from .sweep import CellRuns

_log = logging.getLogger(__name__)

SOAK_UNITS = {"initial_tok_s": "tok/s", "sustained_tok_s": "tok/s", "sustained_ratio": "ratio"}
_PARTS = 5  # The first fifth of the runs gives the initial speed, the last the sustained speed.
_WARN_BELOW = 0.8
_MAX_POINTS = 120
_PROGRESS_S = 30.0
_CONDITIONS = {
    "temperature_c": ("temperature", "°C"),
    "clock_mhz": ("clock", "MHz"),
    "power_w": ("power", "W"),
}


@dataclass(frozen=True)
class SoakPoint:
    """One point of the timeline. Speed and power are means since the point before."""

    time_s: float
    tok_s: float | None
    temperature_c: float | None
    clock_mhz: float | None
    power_w: float | None


@dataclass
class Soak:
    runs: CellRuns
    resident_bytes: list[int] = field(default_factory=list)
    """The backend's memory after each run. Empty if its processes are not visible."""
    timeline: list[SoakPoint] = field(default_factory=list)
    thermometer: Sensor | None = None
    clock: Sensor | None = None

    @property
    def speeds(self) -> list[float]:
        return [it.tokens / it.duration_s for it in self.runs.timed_batches if not it.failures]

    def samples(self) -> dict[str, list[float]]:
        if len(speeds := self.speeds) < 2:
            return {}
        part = max(1, len(speeds) // _PARTS)
        initial, sustained = speeds[:part], speeds[-part:]
        ratio = statistics.median(sustained) / statistics.median(initial)
        return dict(zip(SOAK_UNITS, (initial, sustained, [ratio]), strict=True))

    def add_point(self, time_s: float, batches: Sequence[Batch]) -> None:
        """Read the sensors, and add a point for the runs since the last point."""
        seconds = sum(batch.duration_s for batch in batches)
        is_timed = not any(batch.failures or batch.untimed for batch in batches)
        joules = [batch.joules for batch in batches if batch.joules is not None]
        point = SoakPoint(
            time_s,
            tok_s=sum(batch.tokens for batch in batches) / seconds if is_timed else None,
            temperature_c=self.thermometer.read() if self.thermometer else None,
            clock_mhz=self.clock.read() if self.clock else None,
            power_w=(sum(joules) / seconds or None) if len(joules) == len(batches) else None,
        )
        self.timeline.append(point)

    def to_json(self) -> dict[str, Any]:
        evidence, memory = self.runs.to_json(), self.resident_bytes
        growth = memory[-1] - memory[0] if memory[1:] else None
        ratio, warning, summary = None, None, self.runs.why_untimed or "too few runs to compare"
        if samples := self.samples():
            initial, sustained, ratio = map(statistics.median, samples.values())
            summary = f"sustained {sustained:.1f} tok/s, {ratio:.0%} of the initial {initial:.1f}"
            if ratio < _WARN_BELOW:
                warning = (
                    f"Warning: the speed fell to {ratio:.0%} under load. Check the cooling, the "
                    "power supply and other load. To fail on this, pass "
                    f"--limit 'sustained_ratio>={_WARN_BELOW}'."
                )
        if growth is not None:
            summary += f"; memory {'grew' if growth >= 0 else 'fell'} by {format_size(abs(growth))}"
        lines = [summary, self._describe_conditions(), warning, evidence["summary"]]
        return {
            **evidence,
            "sustained_ratio": ratio,
            "warning": warning,
            "memory_growth_bytes": growth,
            "tok_s": self.speeds,
            "resident_bytes": memory or None,
            "timeline": self.timeline,
            "sensors": {
                "temperature_c": self.thermometer and self.thermometer.source,
                "clock_mhz": self.clock and self.clock.source,
            },
            "summary": "\n".join(filter(None, lines)),
        }

    def _describe_conditions(self) -> str:
        """Give each condition's first and last reading, and name those that cannot be read."""
        parts, unread = [], []
        for key, (name, unit) in _CONDITIONS.items():
            readings = [it for point in self.timeline if (it := getattr(point, key)) is not None]
            if readings:
                parts.append(f"{name} {readings[0]:.4g} to {readings[-1]:.4g} {unit}")
            else:
                unread.append(name)
        if unread and self.timeline:
            names = " and ".join(filter(None, [", ".join(unread[:-1]), unread[-1]]))
            parts.append(f"{names} cannot be read")
        return "; ".join(parts)


async def run_soak(engine: TextEngine, soak: Soak) -> None:
    """Send batches for --soak-time seconds, and add the results to `soak`."""
    settings, cell = engine.route.settings, soak.runs.cell
    processes, batches = _backend_processes(engine), soak.runs.batches
    _log.info("%s: running the load for %g s", cell, settings.soak_time)
    with Sender(engine, cell) as sender:
        soak.runs.record_conditions(engine, sender)
        if engine.runs_on_this_host:
            soak.thermometer = find_thermometer(sender.device_kind)
            soak.clock = find_clock(sender.device_kind)
        for _ in range(settings.warmup_runs):
            await sender.send()
        began = shown = time.monotonic()
        plotted, next_point_s = 0, 0.0
        while time.monotonic() - began < settings.soak_time or len(batches) < 2:
            batches.append(batch := await sender.send())
            if not (batch.finished or batch.untimed):  # Do not flood a backend that is down.
                return
            if processes:
                soak.resident_bytes.append(processes.resident_bytes(exclude=None))
            now = time.monotonic()
            if (elapsed_s := now - began) >= min(next_point_s, settings.soak_time):
                soak.add_point(elapsed_s, batches[plotted:])
                plotted, next_point_s = len(batches), elapsed_s + settings.soak_time / _MAX_POINTS
            if now - shown >= _PROGRESS_S:
                shown = now
                _log.info("  after %.0f s: %s", elapsed_s, batch)


def _backend_processes(engine: TextEngine) -> ProcessTree | None:
    try:
        return ProcessTree(engine.process_ids())
    except (Unreadable, psutil.Error, OSError):
        return None
