"""CPU use by other processes: busy time, minus the harness's time, plus hypervisor steal."""

import contextlib
import math
import time

import psutil

from ...machine.osfiles import Unreadable
from ...machine.processes import ProcessTree, describe_process
from .signal import Signal

_MIN_CORES, _SHARE_OF_ALL = 0.25, 0.05
# CPU times have a resolution of about 10 ms, which is a large error in a short interval. So time
# over the limit is summed across samples, and counts as busy only when the sum exceeds this.
_SLACK_S = 0.08
_MAX_NAMES, _MIN_SHARE_TO_NAME, _NAME_REFRESH_S = 3, 0.1, 10.0
# Guests' time is part of `user` already. Windows' `interrupt` and `dpc` are part of `system`.
_WORKING = ("user", "nice", "system", "irq", "softirq")


class CpuSignal(Signal):
    def __init__(self, own_tree: ProcessTree, max_cores: float | None) -> None:
        self._own_tree = own_tree
        usual = max(_MIN_CORES, _SHARE_OF_ALL * (psutil.cpu_count() or 1))
        self._max_cores = usual if max_cores is None else max_cores
        self._excess_s = _SLACK_S  # Start with no slack. Quiet samples build it up.
        self._last_table = _read_table()
        self._names: list[str] = []
        self._named_at = -math.inf
        self._last = _read_machine()
        own_tree.take_cpu_s()

    def sample(self) -> list[str]:
        before, self._last = self._last, _read_machine()
        elapsed_s, working_s, stolen_s = (b - a for a, b in zip(before, self._last, strict=True))
        others_s = max(-_SLACK_S, working_s - self._own_tree.take_cpu_s())
        excess_s = self._excess_s + others_s + stolen_s - self._max_cores * elapsed_s
        self._excess_s = min(max(0.0, excess_s), _SLACK_S)
        if excess_s <= _SLACK_S:
            self._named_at = -math.inf
            return []
        if self._last[0] - self._named_at >= _NAME_REFRESH_S:
            self._names, self._named_at = self._busiest(others_s), self._last[0]
        causes = self._names.copy()
        if stolen_s > _MIN_SHARE_TO_NAME * (others_s + stolen_s):
            causes.append(f"{stolen_s / elapsed_s:.2f} stolen by the hypervisor")
        return [
            f"other processes used {(others_s + stolen_s) / elapsed_s:.2f} cores, over "
            f"--max-foreign-cpu ({self._max_cores:g}){': ' if causes else ''}{', '.join(causes)}"
        ]

    def _busiest(self, others_s: float) -> list[str]:
        """Name the busiest other processes since the last call. Too slow to run at every poll."""
        before, self._last_table = self._last_table, _read_table()
        own = self._own_tree.pids()
        used = {pid: now - before.get(pid, 0) for pid, now in self._last_table.items()}
        others = [it for it in used if it not in own and used[it] > _MIN_SHARE_TO_NAME * others_s]
        return list(map(describe_process, sorted(others, key=lambda pid: -used[pid])[:_MAX_NAMES]))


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
