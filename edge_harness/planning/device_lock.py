"""Runs that share a cache take turns on a device, so that none spoils another's figures."""

import asyncio
import contextlib
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import psutil

from ..config.cache import cache_folder
from ..errors import Refusal, Refused

log = logging.getLogger(__name__)

_POLL_S = 0.1


class DeviceLocks:
    """A turn is the whole process's. The OS frees it if the process dies."""

    def __init__(self) -> None:
        self._users: Counter[Path] = Counter()
        self._locks: dict[Path, filelock.BaseFileLock] = {}
        self._guard = threading.Lock()

    async def take(self, device: str, patience_s: float) -> Callable[[], None]:
        """Wait for the device. Call the result, once, to give it back."""
        path = _path_of(device)
        self._count(path, +1)
        try:
            for pause in self._pauses(device, patience_s):
                await asyncio.sleep(pause)
        except BaseException:
            self._count(path, -1)
            raise
        return lambda: self._count(path, -1)

    def wait_if_busy(self, device: str, patience_s: float) -> bool:
        """Block until no other run has the device. True if one had it."""
        path, waited = _path_of(device), False
        self._count(path, +1)
        try:
            for pause in self._pauses(device, patience_s):
                time.sleep(pause)
                waited = True
        finally:
            self._count(path, -1)
        return waited

    def _pauses(self, device: str, patience_s: float) -> Iterator[float]:
        deadline, announced = time.monotonic() + patience_s, False
        while busy := self._settle():
            holder = f"edge-harness run (pid {_holder(busy).partition(' ')[0] or 'unknown'})"
            if time.monotonic() > deadline:
                message = f"Another {holder} has held the {device} for {patience_s:g} s."
                remedy = "Let it finish, or raise --load-timeout."
                raise Refused(Refusal("device_unreachable", message, remedy, device.split(":")[0]))
            if not announced:
                log.warning("Waiting for another %s to finish with the %s", holder, device)
                announced = True
            yield _POLL_S

    def _count(self, path: Path, change: int) -> None:
        with self._guard:
            self._users[path] += change
        self._settle()

    def _settle(self) -> Path | None:
        """Hold what is wanted, up to the first device that is busy, and return that one.

        All runs go in one order and hold nothing past the device that they wait for, so no two
        can wait for each other. The CPU is last, as an accelerator's run needs it for references.
        """
        busy = None
        with self._guard:
            for path in sorted(self._users, key=lambda it: (it.stem == "cpu", it)):
                if busy or not self._users[path]:
                    if lock := self._locks.pop(path, None):
                        lock.release()
                elif path not in self._locks and not self._acquire(path):
                    busy = path
        return busy

    def _acquire(self, path: Path) -> bool:
        lock = filelock.FileLock(path, thread_local=False)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
            self._locks[path] = lock
            path.with_suffix(".holder").write_text(_identity(psutil.Process()))
        except filelock.Timeout:
            return _holder(path) in _ancestors()  # A run inside another shares its turn.
        except OSError as error:
            log.info(
                "Not taking turns on the device: %s is not writable (%s)", path, error.strerror
            )
        return True


def _path_of(device: str) -> Path:
    return cache_folder() / "turns" / f"{device.replace(':', '-')}.lock"


def _holder(path: Path) -> str:
    try:
        return path.with_suffix(".holder").read_text(errors="replace")
    except OSError:
        return ""


def _ancestors() -> set[str]:
    found = set()
    with contextlib.suppress(psutil.Error, OSError):
        for process in psutil.Process(os.getpid()).parents():
            found.add(_identity(process))
    return found


def _identity(process: psutil.Process) -> str:
    """Containers that share a cache reuse each other's pids, so the namespace is a part of it."""
    namespace = Path("/proc/self/ns/pid")
    return f"{process.pid} {namespace.readlink() if namespace.is_symlink() else ''}"


DEVICE_LOCKS = DeviceLocks()
