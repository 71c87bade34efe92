"""Other processes' work on a GPU. Holding its memory is not work."""

import time
from collections import defaultdict
from pathlib import Path

from ...machine import nvml
from ...machine.osfiles import SYSFS, Unreadable, read_number, required_number
from ...machine.processes import ProcessTree, describe_process
from .signal import Signal

_MOST_PERCENT = 5  # A desktop's compositor takes a few.
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC  # The kernel gives the first namespace this inode.
# The files that give a whole GPU's load, with what each reads at 1%.
_LOAD_FILES = {
    "class/drm/card[0-9]/device/gpu_busy_percent": 1,  # AMD
    "devices/platform/gpu.0/load": 10,  # Jetson
    "devices/gpu.0/load": 10,
}


def gpu_signal(ours: ProcessTree, sysfs: Path = SYSFS) -> Signal:
    try:
        return GpuProcesses(ours)
    except Unreadable as why:
        return WholeGpus(str(why), sysfs)


class GpuProcesses(Signal):
    def __init__(self, ours: ProcessTree) -> None:
        self._ours, self._were_ours = ours, ours.pids()
        self._gpus = nvml.gpus_that_answer(lambda gpu: nvml.work_since(gpu, 0))
        if not self._gpus:
            raise Unreadable("its driver does not say which process uses the GPU")
        if not sees_the_hosts_pids():
            raise Unreadable("in a container, NVML may give pids that are not this system's")
        self._seen_us = dict.fromkeys(self._gpus, time.time_ns() // 1000)

    def sample(self) -> list[str]:
        are_ours = self._ours.pids()
        ours, self._were_ours = are_ours | self._were_ours, are_ours  # A worker may just have left.
        reasons = []
        for number, gpu in self._gpus.items():
            percent: dict[int, int] = defaultdict(int)
            for work in nvml.work_since(gpu, self._seen_us[number]):
                self._seen_us[number] = max(self._seen_us[number], work.timeStamp)
                if work.pid not in ours and work.smUtil:
                    percent[work.pid] = max(percent[work.pid], work.smUtil)
            if (total := sum(percent.values())) > _MOST_PERCENT:
                names = ", ".join(map(describe_process, percent))
                reasons.append(f"others used {total}% of GPU {number}: {names}")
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
        return [f"{gpu} is {load}% busy" for gpu, load in percent.items() if load > _MOST_PERCENT]


def sees_the_hosts_pids() -> bool:
    namespace = Path("/proc/self/ns/pid")
    return not namespace.exists() or namespace.stat().st_ino == _HOSTS_PID_NAMESPACE
