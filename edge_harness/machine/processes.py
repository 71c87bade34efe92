"""Track the processes that belong to a measurement as they start and exit."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import psutil

T = TypeVar("T")


class ProcessTree:
    """Root processes and their descendants. A descendant stays a member after its parent exits."""

    def __init__(self, roots: Iterable[int]) -> None:
        self._known = set(psutil.pids())
        self._roots: list[psutil.Process] = []
        self._members: dict[int, psutil.Process] = {}
        for pid in roots:
            with contextlib.suppress(psutil.Error):
                self._roots.append(psutil.Process(pid))
        self.rescan()
        self._times = self._read_times()

    def rescan(self) -> None:
        """Find the members by scanning the full process table. This is safe against pid reuse."""
        found = self.living()
        for root in filter(_is_alive, self._roots):
            with contextlib.suppress(psutil.Error, OSError):
                found += [root, *root.children(recursive=True)]
        self._members = {each.pid: each for each in found}

    def living(self) -> list[psutil.Process]:
        """Return the members found so far that are still running."""
        return list(filter(_is_alive, self._members.values()))

    def pids(self) -> set[int]:
        """Return the members' pids. Only new processes are read, so it is cheap enough to poll."""
        present = set(psutil.pids())
        members = {pid: each for pid, each in self._members.items() if pid in present}
        new_processes = {}
        for pid in present - self._known:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                new_processes[process] = process.ppid()
        while children := [each for each, parent in new_processes.items() if parent in members]:
            for child in children:
                members[child.pid] = child
                del new_processes[child]
        self._known, self._members = present, members
        return set(members)

    def take_cpu_s(self) -> float:
        """Return the CPU seconds that the members have used since the last call."""
        self.pids()
        before, now = self._times, self._read_times()
        self._times = now
        living = sum(own - before.get(pid, (0, 0))[0] for pid, (own, _) in now.items())
        reaped = sum(child_s - before.get(pid, (0, 0))[1] for pid, (_, child_s) in now.items())
        # A parent inherits all the CPU time of an exited child. Subtract the part already counted.
        counted = sum(sum(times) for pid, times in before.items() if pid not in now)
        return living + max(0.0, reaped - counted)

    def resident_by_pid(self) -> dict[int, int]:
        self.rescan()
        return self._each(lambda process: process.memory_info().rss)

    def resident_bytes(self, exclude: int | None) -> int:
        return sum(size for pid, size in self.resident_by_pid().items() if pid != exclude)

    def _read_times(self) -> dict[int, tuple[float, float]]:
        """Return each member's own CPU time and the CPU time of its exited children."""
        return {
            pid: (times.user + times.system, times.children_user + times.children_system)
            for pid, times in self._each(psutil.Process.cpu_times).items()
        }

    def _each(self, read: Callable[[psutil.Process], T]) -> dict[int, T]:
        readings = {}
        for pid, process in self._members.items():
            with contextlib.suppress(psutil.Error):
                readings[pid] = read(process)
        return readings


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError) as error:
        return not isinstance(error, psutil.NoSuchProcess)


def describe_process(pid: int) -> str:
    try:
        name = psutil.Process(pid).name()
    except (psutil.Error, OSError):
        return f"pid {pid}"
    return f"{''.join(filter(str.isprintable, name))} (pid {pid})"
