"""A runtime's own program, such as a server, that does not outlive this process."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from ..worker.memory import peak_resident_bytes
from .memory import MemoryUse
from .process import WorkerProcess

_SUPERVISOR = Path(__file__).with_name("supervisor.py")


class ProgramProcess(WorkerProcess):
    """A program under a supervisor, which kills it if this process dies."""

    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        on_gpu: bool,
        on_output: Callable[[bytes], None],
    ) -> None:
        # On Windows a virtual environment's python.exe is only a launcher for the real interpreter.
        python = getattr(sys, "_base_executable", sys.executable)
        supervisor = [python, "-I", "-S", str(_SUPERVISOR)]
        super().__init__(supervisor, env, {"command": command}, on_gpu, on_output)
        self.memory.worker_pid = self.pid  # The supervisor's memory is not the program's.

    @property
    def is_gone(self) -> bool:
        return self.has_exited and not self._tree.living()

    async def stop(self) -> bool:
        """Have the supervisor kill the program. Return whether all processes were seen to exit."""
        return await asyncio.shield(self.end(0, by_guard=True))

    def peak_memory(self, allocated_on_gpu: int | None) -> MemoryUse:
        """Return the peak so far. `allocated_on_gpu` is the runtime's own count."""
        self.memory.sample()
        reported = sum(_peak_of(each) for each in self._tree.living() if each.pid != self.pid)
        sampled = self.memory.others_peak_bytes
        on_gpu = max(allocated_on_gpu or 0, self.memory.gpu_peak_bytes)
        return MemoryUse(max(reported, sampled) or None, reported or None, sampled, on_gpu or None)


def _peak_of(process: psutil.Process) -> int:
    """Return the peak that the OS keeps for a process. macOS keeps none."""
    with contextlib.suppress(psutil.Error, OSError):
        return peak_resident_bytes(process.pid) or getattr(process.memory_info(), "peak_wset", 0)
    return 0
