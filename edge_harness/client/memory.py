"""A worker's memory: its own report, put together with what is seen of it from outside."""

from dataclasses import dataclass

from ..machine.devices.linux import drm_bytes
from ..machine.nvml import vram_of
from ..machine.processes import ProcessTree
from ..planning.target import Target
from ..worker.wire.calls import Peaks


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int | None
    """In RAM, the worker and its children together. None if the worker could not be measured."""
    reported_peak_bytes: int | None
    sampled_peak_bytes: int | None
    device_peak_bytes: int | None = None
    """What its GPU holds for it, where the runtime's allocator or the OS counts that."""

    def by_pool(self, target: Target) -> dict[str, int]:
        """As far as it was measured. An integrated GPU's buffers are RAM that RSS leaves out."""
        ram, gpu = self.peak_bytes or 0, self.device_peak_bytes or 0
        by_kind = {"gpu_discrete": gpu, "gpu_integrated": ram + gpu}
        return target.needs(by_kind.get(target.device.kind, ram), ram)


class TreeMemory:
    """The most that a process and its descendants have been seen to hold."""

    def __init__(self, tree: ProcessTree, on_gpu: bool) -> None:
        self._tree, self._on_gpu = tree, on_gpu
        self.worker_pid: int | None = None
        """From its hello. What was started may be only a launcher, as a venv's python.exe is."""
        self.peak_bytes = self.gpu_peak_bytes = 0
        self.others_peak_bytes = 0
        """Of the whole tree but the worker itself."""

    def sample(self) -> None:
        resident = self._tree.resident_by_pid()
        self.peak_bytes = max(self.peak_bytes, sum(resident.values()))
        if self._on_gpu:
            held = vram_of(resident) or drm_bytes(resident) or 0
            self.gpu_peak_bytes = max(self.gpu_peak_bytes, held)
        if self.worker_pid is not None:
            resident.pop(self.worker_pid, None)
            self.others_peak_bytes = max(self.others_peak_bytes, sum(resident.values()))


def measure_use(peaks: Peaks, seen: TreeMemory | None) -> MemoryUse:
    reported = peaks.own and peaks.own + peaks.children
    if seen is None:
        return MemoryUse(reported, reported, None, peaks.device)
    seen.sample()
    # The worker's figures catch a spike between two samples; ours catch every child.
    others = max(peaks.children, seen.others_peak_bytes)
    peak = peaks.own and max(peaks.own + others, seen.peak_bytes)
    device = max(peaks.device or 0, seen.gpu_peak_bytes)
    return MemoryUse(peak or None, reported, seen.peak_bytes, device or None)
