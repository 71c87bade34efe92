"""A worker's memory use, from its own report and from the controller's samples."""

from dataclasses import dataclass

from ..config.values import format_size
from ..machine.devices.linux import drm_bytes
from ..machine.nvml import vram_of
from ..machine.processes import ProcessTree
from ..planning.budget import Budget
from ..planning.target import Target
from ..worker.wire.calls import Peaks


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int | None
    """The peak RAM of the worker and its children. None if the worker could not be measured."""
    reported_peak_bytes: int | None
    sampled_peak_bytes: int | None
    device_peak_bytes: int | None = None
    """The worker's peak GPU memory, if the runtime's allocator or the OS reports it."""

    def by_pool(self, target: Target) -> dict[str, int]:
        """Return the measured peak per pool. RSS omits an integrated GPU's buffers, so add them."""
        ram, gpu = self.peak_bytes or 0, self.device_peak_bytes or 0
        by_kind = {"gpu_discrete": gpu, "gpu_integrated": ram + gpu}
        return target.needs(by_kind.get(target.device.kind, ram), ram)

    def against(self, budget: Budget, target: Target) -> tuple[int, list[str]]:
        """Return the peak in the device's pool, and a phrase for each pool that is over budget."""
        peaks, allowed = self.by_pool(target), target.needs(budget.peak_bytes, budget.host_bytes)
        return peaks[next(iter(allowed))], [
            f"{format_size(peaks[pool])} of {pool}, against {format_size(size)}"
            for pool, size in allowed.items()
            if peaks[pool] > size
        ]


class TreeMemory:
    """The sampled peak memory of a process and its descendants."""

    def __init__(self, tree: ProcessTree, on_gpu: bool) -> None:
        self._tree, self._on_gpu = tree, on_gpu
        self.worker_pid: int | None = None
        """The pid from the worker's hello. The started process may be only a launcher."""
        self.peak_bytes = self.gpu_peak_bytes = 0
        self.others_peak_bytes = 0
        """The peak RAM of all processes in the tree except the worker."""

    def sample(self) -> None:
        resident = self._tree.resident_by_pid()
        self.peak_bytes = max(self.peak_bytes, sum(resident.values()))
        if self._on_gpu:
            gpu_bytes = vram_of(resident) or drm_bytes(resident) or 0
            self.gpu_peak_bytes = max(self.gpu_peak_bytes, gpu_bytes)
        if self.worker_pid is not None:
            resident.pop(self.worker_pid, None)
            self.others_peak_bytes = max(self.others_peak_bytes, sum(resident.values()))


def measure_use(peaks: Peaks, sampled: TreeMemory | None) -> MemoryUse:
    reported = peaks.own and peaks.own + peaks.children
    if sampled is None:
        return MemoryUse(reported, reported, None, peaks.device)
    sampled.sample()
    # The worker's report includes spikes between samples. The samples include every child.
    children = max(peaks.children, sampled.others_peak_bytes)
    peak = peaks.own and max(peaks.own + children, sampled.peak_bytes)
    device = max(peaks.device or 0, sampled.gpu_peak_bytes)
    return MemoryUse(peak or None, reported, sampled.peak_bytes, device or None)
