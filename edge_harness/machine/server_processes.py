"""Observe a server on this host through the OS: its CPU time, memory and connections."""

import contextlib
import os
from collections.abc import Callable, Iterable

import psutil

from .devices.linux import drm_bytes
from .nvml import vram_of
from .osfiles import Unreadable
from .processes import ProcessTree


class ServerProcesses:
    """The processes that listen on a server's port, and their descendants."""

    def __init__(
        self,
        roots: Iterable[int],
        serves_another_model: Callable[[psutil.Process], bool] = lambda _: False,
    ) -> None:
        """Raise Unreadable if the processes cannot be told apart from the harness."""
        self._tree, self._serves_another_model = ProcessTree(roots), serves_another_model
        self._cpu_s = 0.0
        if os.getpid() in self._tree.pids():
            raise Unreadable("the harness runs inside the server's own processes")

    def cpu_s(self) -> float:
        """Return the CPU seconds that the processes have used since they were found."""
        self._cpu_s += self._tree.take_cpu_s()
        return self._cpu_s

    def memory_bytes(self) -> tuple[int, int]:
        """Return the resident RAM and the GPU memory. GPU memory that the OS does not show is 0."""
        resident = self._tree.resident_by_pid()
        for process in self._tree.living():
            with contextlib.suppress(psutil.Error):
                if self._serves_another_model(process):
                    resident.pop(process.pid, None)
        return sum(resident.values()), vram_of(resident) or drm_bytes(resident) or 0

    def has_clients(self) -> bool:
        return any(is_incoming for _, is_incoming in self._peers())

    def why_a_proxy(self) -> str | None:
        """Return the sign that another server does the work, or None. Call it during a request."""
        for address, is_incoming in self._peers():
            if not is_incoming:
                return (
                    f"The program at --url is connected to {address}, so it may be a proxy and "
                    "not the model's server. Give the server's direct address as --url."
                )
        return None

    def _peers(self) -> list[tuple[str, bool]]:
        """Return each TCP peer outside these processes, and whether it connected to them."""
        self._tree.rescan()
        sockets = []
        for process in self._tree.living():
            with contextlib.suppress(psutil.Error):  # Another user's sockets are hidden.
                sockets += process.net_connections("tcp")
        listening = {it.laddr.port for it in sockets if it.status == psutil.CONN_LISTEN}
        ends = [
            (it.laddr.port, it.raddr)
            for it in sockets
            if it.status == psutil.CONN_ESTABLISHED and it.raddr
        ]
        own = {(port, peer.port) for port, peer in ends}
        return [
            (f"{peer.ip}:{peer.port}", port in listening)
            for port, peer in ends
            if (peer.port, port) not in own and peer.port not in listening
        ]
