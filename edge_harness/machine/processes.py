"""The processes that belong to a measurement, followed as they come and go."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import psutil

T = TypeVar("T")


class ProcessTree:
    """Some processes and their descendants.

    After the first look, only new processes are asked for their parents: reading the whole
    table at every poll would be a load of its own.
    """

    def __init__(self, roots: Iterable[int]) -> None:
        self._known = set(psutil.pids())
        self._members: dict[int, psutil.Process] = {}
        for pid in roots:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(pid)
                self._members |= {each.pid: each for each in (root, *root.children(recursive=True))}
        self._times = self._read_times()

    def pids(self) -> set[int]:
        present = set(psutil.pids())
        members = {pid: each for pid, each in self._members.items() if pid in present}
        newcomers = {}
        for pid in present - self._known:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                newcomers[process] = process.ppid()
        while children := [each for each, parent in newcomers.items() if parent in members]:
            for child in children:
                members[child.pid] = child
                del newcomers[child]
        self._known, self._members = present, members
        return set(members)

    def take_cpu_s(self) -> float:
        """The CPU time that they have used since the last call."""
        before, now = self._times, self._read_times()
        self._times = now
        living = sum(own - before.get(pid, (0, 0))[0] for pid, (own, _) in now.items())
        reaped = sum(theirs - before.get(pid, (0, 0))[1] for pid, (_, theirs) in now.items())
        # A parent is credited with a child's whole life, of which this much was counted before.
        counted = sum(sum(times) for pid, times in before.items() if pid not in now)
        return living + max(0.0, reaped - counted)

    def resident_bytes(self, but: int | None) -> int:
        return sum(rss for pid, rss in self._each(lambda it: it.memory_info().rss) if pid != but)

    def _read_times(self) -> dict[int, tuple[float, float]]:
        """Each one's own time, and that of the children it has waited for."""
        return {
            pid: (times.user + times.system, times.children_user + times.children_system)
            for pid, times in self._each(psutil.Process.cpu_times)
        }

    def _each(self, read: Callable[[psutil.Process], T]) -> Iterator[tuple[int, T]]:
        for pid in self.pids():
            with contextlib.suppress(psutil.Error):
                yield pid, read(self._members[pid])


def describe_process(pid: int) -> str:
    try:
        name = psutil.Process(pid).name()
    except (psutil.Error, OSError):
        return f"pid {pid}"
    return f"{''.join(filter(str.isprintable, name))} (pid {pid})"
