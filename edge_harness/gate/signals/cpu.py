"""The CPU time that went to others: all that was not idle, less our own, and what was stolen."""

import contextlib
import math
import time

import psutil

from ...machine.osfiles import Unreadable
from ...machine.processes import ProcessTree, describe_process
from .signal import Signal

_LEAST_CORES, _SHARE_OF_ALL = 0.25, 0.05
# Times come in ticks of 10 ms or so, which a short interval would magnify. So what exceeds the
# limit is added up from sample to sample, and counts once it passes this.
_SLACK_S = 0.08
_NAMED, _WORTH_NAMING, _RENAME_S = 3, 0.1, 10.0
# Guests' time is part of `user` already. Windows' `interrupt` and `dpc` are part of `system`.
_WORKING = ("user", "nice", "system", "irq", "softirq")


class CpuSignal(Signal):
    def __init__(self, ours: ProcessTree, most_cores: float | None) -> None:
        self._ours = ours
        usual = max(_LEAST_CORES, _SHARE_OF_ALL * (psutil.cpu_count() or 1))
        self._most_cores = usual if most_cores is None else most_cores
        self._excess_s = _SLACK_S  # The slack has to be earned, by being quiet.
        self._last_table = _read_table()
        self._names: list[str] = []
        self._named_at = -math.inf
        self._last = _read_machine()
        ours.take_cpu_s()

    def sample(self) -> list[str]:
        before, self._last = self._last, _read_machine()
        elapsed_s, working_s, stolen_s = (b - a for a, b in zip(before, self._last, strict=True))
        others_s = max(-_SLACK_S, working_s - self._ours.take_cpu_s())
        excess_s = self._excess_s + others_s + stolen_s - self._most_cores * elapsed_s
        self._excess_s = min(max(0.0, excess_s), _SLACK_S)
        if excess_s <= _SLACK_S:
            self._named_at = -math.inf
            return []
        if self._last[0] - self._named_at >= _RENAME_S:
            self._names, self._named_at = self._busiest(others_s), self._last[0]
        causes = self._names.copy()
        if stolen_s > _WORTH_NAMING * (others_s + stolen_s):
            causes.append(f"{stolen_s / elapsed_s:.2f} stolen by the hypervisor")
        return [
            f"others used {(others_s + stolen_s) / elapsed_s:.2f} cores, over --max-foreign-cpu "
            f"({self._most_cores:g}){': ' if causes else ''}{', '.join(causes)}"
        ]

    def _busiest(self, others_s: float) -> list[str]:
        """Since the last look. Reading the whole table costs too much for every poll."""
        before, self._last_table = self._last_table, _read_table()
        ours = self._ours.pids()
        used = {pid: now - before.get(pid, 0) for pid, now in self._last_table.items()}
        others = [pid for pid in used if pid not in ours and used[pid] > _WORTH_NAMING * others_s]
        return list(map(describe_process, sorted(others, key=lambda pid: -used[pid])[:_NAMED]))


def _read_machine() -> tuple[float, float, float]:
    try:
        times = psutil.cpu_times()
    except (psutil.Error, OSError) as error:
        raise Unreadable(f"the system gives no CPU times ({error})") from None
    if not any(times):  # As in some sandboxes.
        raise Unreadable("the system's CPU times are all 0")
    working_s = sum(getattr(times, name, 0.0) for name in _WORKING)
    return time.perf_counter(), working_s, getattr(times, "steal", 0.0)


def _read_table() -> dict[int, float]:
    used = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            used[process.pid] = sum(process.cpu_times()[:2])
    used.pop(0, None)  # Windows counts idle time as this process's.
    return used
