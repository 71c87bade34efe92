"""Device locks, so that runs that share a cache do not disturb each other's measurements."""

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
    """The device locks of this process. The OS releases them if the process dies."""

    def __init__(self) -> None:
        self._users: Counter[Path] = Counter()
        self._locks: dict[Path, filelock.BaseFileLock] = {}
        self._mutex = threading.Lock()

    async def take(self, device: str, timeout_s: float) -> Callable[[], None]:
        """Wait for the device lock. Return a function that releases it; call that function once."""
        path = _path_of(device)
        self._count(path, +1)
        try:
            for pause in self._pauses(device, timeout_s):
                await asyncio.sleep(pause)
        except BaseException:
            self._count(path, -1)
            raise
        return lambda: self._count(path, -1)

    def wait_if_busy(self, device: str, timeout_s: float) -> bool:
        """Block until no other run has the device lock. Return whether there was a wait."""
        path, waited = _path_of(device), False
        self._count(path, +1)
        try:
            for pause in self._pauses(device, timeout_s):
                time.sleep(pause)
                waited = True
        finally:
            self._count(path, -1)
        return waited

    def _pauses(self, device: str, timeout_s: float) -> Iterator[float]:
        deadline, announced = time.monotonic() + timeout_s, False
        while busy := self._update_locks():
            holder = f"edge-harness run (pid {_holder(busy).partition(' ')[0] or 'unknown'})"
            if time.monotonic() > deadline:
                message = f"Another {holder} has held the {device} for {timeout_s:g} s."
                remedy = "Wait for that run to finish, or raise --load-timeout."
                raise Refused(Refusal("device_unreachable", message, remedy, device.split(":")[0]))
            if not announced:
                log.warning("Waiting for another %s to finish with the %s", holder, device)
                announced = True
            yield _POLL_S

    def _count(self, path: Path, change: int) -> None:
        with self._mutex:
            self._users[path] += change
        self._update_locks()

    def _update_locks(self) -> Path | None:
        """Acquire the wanted locks in order, release the rest, and return the first busy lock.

        All runs use the same order and keep no lock after the one that they wait for, which
        prevents deadlock. The CPU is last, because an accelerator run needs it for references.
        """
        busy = None
        with self._mutex:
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
            return _holder(path) in _ancestors()  # A child run shares its parent's lock.
        except OSError as error:
            log.info("Running without a device lock: cannot write %s (%s)", path, error.strerror)
        return True


def _path_of(device: str) -> Path:
    return cache_folder() / "turns" / f"{device.replace(':', '-')}.lock"


def _holder(path: Path) -> str:
    try:
        return path.with_suffix(".holder").read_text(errors="replace")
    except OSError:
        return ""


def _ancestors() -> set[str]:
    with contextlib.suppress(psutil.Error, OSError):
        return set(map(_identity, psutil.Process(os.getpid()).parents()))
    return set()


def _identity(process: psutil.Process) -> str:
    """Return the pid and its namespace, since containers that share a cache can reuse pids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{process.pid} {namespace.readlink() if namespace.is_symlink() else ''}"


DEVICE_LOCKS = DeviceLocks()
