"""Run a constant load for minutes, to find thermal throttling and memory leaks."""

import logging
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from ..config.values import format_size
from ..machine.osfiles import Unreadable
from ..machine.processes import ProcessTree
from ..sessions.text import TextEngine
from .batches import Sender
from .sweep import CellRuns

_log = logging.getLogger(__name__)

_PARTS = 5  # The first fifth of the runs gives the initial speed, the last the sustained speed.
_PROGRESS_S = 30.0


@dataclass
class Soak:
    runs: CellRuns
    resident_bytes: list[int] = field(default_factory=list)
    """The backend's memory after each run. Empty if its processes are not visible."""

    @property
    def speeds(self) -> list[float]:
        return [it.tokens / it.duration_s for it in self.runs.timed_batches if not it.failures]

    def samples(self) -> dict[str, list[float]]:
        speeds = self.speeds
        part = max(1, len(speeds) // _PARTS)
        samples = {"initial_tok_s": speeds[:part], "sustained_tok_s": speeds[-part:]}
        return samples if len(speeds) > 1 else {}

    def to_json(self) -> dict[str, Any]:
        evidence, memory = self.runs.to_json(), self.resident_bytes
        growth = memory[-1] - memory[0] if memory[1:] else None
        ratio, summary = None, self.runs.why_untimed or "too few runs to compare"
        if samples := self.samples():
            initial, sustained = map(statistics.median, samples.values())
            ratio = sustained / initial
            summary = f"sustained {sustained:.1f} tok/s, {ratio:.0%} of the initial {initial:.1f}"
        if growth is not None:
            summary += f"; memory {'grew' if growth >= 0 else 'fell'} by {format_size(abs(growth))}"
        return {
            **evidence,
            "sustained_ratio": ratio,
            "memory_growth_bytes": growth,
            "tok_s": self.speeds,
            "resident_bytes": memory or None,
            "summary": "\n".join(filter(None, [summary, evidence["summary"]])),
        }


async def run_soak(engine: TextEngine, soak: Soak) -> None:
    """Send batches for --soak-time seconds, and add the results to `soak`."""
    settings, cell = engine.route.settings, soak.runs.cell
    processes, batches = _backend_processes(engine), soak.runs.batches
    _log.info("%s: running the load for %g s", cell, settings.soak_time)
    with Sender(engine, cell) as sender:
        soak.runs.record_conditions(engine, sender)
        for _ in range(settings.warmup_runs):
            await sender.send()
        began = shown = time.monotonic()
        while time.monotonic() - began < settings.soak_time or len(batches) < 2:
            batches.append(batch := await sender.send())
            if not (batch.finished or batch.untimed):  # Do not flood a backend that is down.
                return
            if processes:
                soak.resident_bytes.append(processes.resident_bytes(exclude=None))
            if (now := time.monotonic()) - shown >= _PROGRESS_S:
                shown = now
                _log.info("  after %.0f s: %s", now - began, batch)


def _backend_processes(engine: TextEngine) -> ProcessTree | None:
    try:
        return ProcessTree(engine.process_ids())
    except (Unreadable, psutil.Error, OSError):
        return None
