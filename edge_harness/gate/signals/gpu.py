"""GPU use by other processes. Allocated GPU memory alone does not count as use."""

import time
from collections import defaultdict
from pathlib import Path

from ...machine import nvml
from ...machine.osfiles import SYSFS, Unreadable, read_number, required_number
from ...machine.processes import ProcessTree, describe_process
from .signal import Signal

_MAX_PERCENT = 5  # A desktop compositor uses a few percent.
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC  # The kernel gives the first namespace this inode.
# The files that report a GPU's total load, each with the value that means 1%.
_LOAD_FILES = {
    "class/drm/card[0-9]/device/gpu_busy_percent": 1,  # AMD
    "devices/platform/gpu.0/load": 10,  # Jetson
    "devices/gpu.0/load": 10,
}


def gpu_signal(own_tree: ProcessTree, sysfs: Path = SYSFS) -> Signal:
    try:
        return GpuProcesses(own_tree)
    except Unreadable as why:
        return WholeGpus(str(why), sysfs)


class GpuProcesses(Signal):
    def __init__(self, own_tree: ProcessTree) -> None:
        self._own_tree, self._previous_pids = own_tree, own_tree.pids()
        self._gpus = nvml.gpus_that_answer(lambda gpu: nvml.work_since(gpu, 0))
        if not self._gpus:
            raise Unreadable("its driver does not say which process uses the GPU")
        if not sees_the_hosts_pids():
            raise Unreadable("in a container, NVML may give pids that are not this system's")
        self._seen_us = dict.fromkeys(self._gpus, time.time_ns() // 1000)

    def sample(self) -> list[str]:
        current_pids = self._own_tree.pids()
        own = current_pids | self._previous_pids  # Includes a worker that has just exited.
        self._previous_pids = current_pids
        reasons = []
        for number, gpu in self._gpus.items():
            percent: dict[int, int] = defaultdict(int)
            for work in nvml.work_since(gpu, self._seen_us[number]):
                self._seen_us[number] = max(self._seen_us[number], work.timeStamp)
                if work.pid not in own and work.smUtil:
                    percent[work.pid] = max(percent[work.pid], work.smUtil)
            if (total := sum(percent.values())) > _MAX_PERCENT:
                names = ", ".join(map(describe_process, percent))
                reasons.append(f"other processes used {total}% of GPU {number}: {names}")
        return reasons


class WholeGpus(Signal):
    def __init__(self, blind: str, sysfs: Path) -> None:
        self.blind = blind
        self._gpus = nvml.gpus_that_answer(nvml.busy_percent)
        self._files = {
            path: one_percent
            for pattern, one_percent in _LOAD_FILES.items()
            for path in sysfs.glob(pattern)
            if read_number(path) is not None
        }
        if not self._gpus and not self._files:
            raise Unreadable("no GPU here reports its load")

    def sample(self) -> list[str]:
        percent = {f"GPU {number}": nvml.busy_percent(gpu) for number, gpu in self._gpus.items()}
        for path, one_percent in self._files.items():
            percent[str(path.parent)] = required_number(path) // one_percent
        return [f"{gpu} is {load}% busy" for gpu, load in percent.items() if load > _MAX_PERCENT]


def sees_the_hosts_pids() -> bool:
    namespace = Path("/proc/self/ns/pid")
    return not namespace.exists() or namespace.stat().st_ino == _HOSTS_PID_NAMESPACE
