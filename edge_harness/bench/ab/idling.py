"""Keep the idle side off the cores. A runtime's threads spin for a while after their last step."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from pathlib import PurePath

import psutil

from ...client import supervisor
from ...machine.osfiles import Unreadable
from ...machine.processes import ProcessTree
from ...sessions.session import Session
from ...worker import guard

_POLL_S, _QUIET_CPU_S, _MAX_WAIT_S = 0.04, 0.005, 3.0
_UNSEEN_SPIN_S = 0.2


class Idler:
    """Suspends the processes that the harness started, and waits for a user's server to rest."""

    def __init__(self, sessions: Iterable[Session]) -> None:
        own, servers, self._pause_s = set[int](), set[int](), 0.0
        for session in sessions:
            is_server = session.route.spec.backend.is_external
            try:
                (servers if is_server else own).update(session.process_ids())
            except Unreadable:
                self._pause_s = _UNSEEN_SPIN_S if session.runs_on_this_host else self._pause_s
        self._own = [each for each in ProcessTree(own).living() if not _is_guard(each)]
        self._servers = ProcessTree(servers) if servers else None
        self._suspended: list[psutil.Process] = []
        self.server_never_rests = False

    async def rest(self) -> None:
        """Return when the side uses no CPU."""
        for process in self._own:
            self._suspended.append(process)
            with contextlib.suppress(psutil.Error):  # The next request reports a lost worker.
                process.suspend()
        await asyncio.sleep(self._pause_s)
        if self._servers and not self.server_never_rests:
            self.server_never_rests = not await _becomes_quiet(self._servers)

    def wake(self) -> None:
        while self._suspended:
            with contextlib.suppress(psutil.Error):
                self._suspended.pop().resume()


async def _becomes_quiet(tree: ProcessTree) -> bool:
    deadline = time.monotonic() + _MAX_WAIT_S
    tree.take_cpu_s()
    while time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
        if tree.take_cpu_s() < _QUIET_CPU_S:
            return True
    return False


def _is_guard(process: psutil.Process) -> bool:
    """Return whether this process must keep running, to kill the runtime if the controller dies."""
    scripts = {PurePath(str(each.__file__)).parts[-2:] for each in (guard, supervisor)}
    with contextlib.suppress(psutil.Error):
        return any(PurePath(word).parts[-2:] in scripts for word in process.cmdline())
    return False
