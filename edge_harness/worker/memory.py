"""Measure the worker's memory from inside, because a controller on another OS cannot."""

import sys
from pathlib import Path

from . import dxcore


def gpu_bytes_by_windows() -> int:
    """Return the GPU memory that Windows or WSL counts for this process now.

    The value serves as a peak, because runtimes keep the memory that they allocate.
    """
    return sum(adapter.used_bytes or 0 for adapter in dxcore.adapters())


def peak_resident_bytes(pid: int | None = None) -> int | None:
    """Return the peak resident memory of this process or, on Linux only, of process `pid`."""
    if sys.platform == "win32":
        return None if pid else _peak_working_set()
    if sys.platform == "darwin":
        import resource

        return None if pid else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts from the peak of the parent process, so read VmHWM instead.
    status = Path(f"/proc/{pid or 'self'}/status")
    for line in status.read_bytes().splitlines() if status.exists() else ():
        if line.startswith(b"VmHWM:"):
            return int(line.split()[1]) * 1024
    return None


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    class _ProcessMemoryCounters(ctypes.Structure):
        _fields_ = (
            ("cb", wintypes.DWORD),
            ("PageFaultCount", wintypes.DWORD),
            ("PeakWorkingSetSize", ctypes.c_size_t),
            ("other_sizes", ctypes.c_size_t * 7),
        )

    def _peak_working_set() -> int | None:
        counters = _ProcessMemoryCounters(cb=ctypes.sizeof(_ProcessMemoryCounters))
        this_process = wintypes.HANDLE(-1)
        read = ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo
        succeeded = read(this_process, ctypes.byref(counters), counters.cb)
        return int(counters.PeakWorkingSetSize) if succeeded else None
