"""List this host's devices and memory pools, using the OS and the vendors' libraries."""

import os
import platform
from collections import Counter
from dataclasses import dataclass, replace

from ...worker.wire.device import Device
from .. import windows
from ..hardware import HOST_RAM, NVIDIA, WINDOWS_RAM, DetectedDevice, HostDevice, Pool
from ..resources import host_ram, processor
from .linux import linux_devices
from .nvidia import nvidia_gpus
from .windows import windows_gpus, windows_npus, windows_ram

_NO_NVML = "NVML does not list this GPU. Install NVIDIA's driver; in a container, pass --gpus."


@dataclass(frozen=True)
class Survey:
    devices: tuple[HostDevice, ...]
    vram: tuple[Pool, ...]

    def of_kind(self, kind: str) -> list[HostDevice]:
        return [device for device in self.devices if device.kind == kind]

    def identify(self, seen: Device, vendor: str | None) -> HostDevice | None:
        """Match a device that a runtime reports to a host device. Names and indices may differ."""
        if seen.emulated:
            return None
        devices = [it for it in self.of_kind(seen.kind) if it.suits(vendor)]
        number = int(seen.id) if seen.id.isdigit() else 0
        if devices and devices[0].vendor == NVIDIA and seen.id.isdigit():
            devices, number = _cuda_candidates(devices, number)
        devices = [it for it in devices if it.name == seen.name] or devices
        devices = [it for it in devices if not it.problem] or devices
        return next(iter(devices[number:] or devices[-1:]), None)


def survey(all_npus: bool = False) -> Survey:
    """List the host's devices. `all_npus` adds Windows NPUs, which take 1 to 2 s to list."""
    system = platform.system()
    found = [] if system == "Darwin" else nvidia_gpus()
    has_nvml = bool(found)
    if has_windows():
        others = [*windows_gpus(), *(windows_npus() if all_npus else ())]
    else:
        others = [_without_nvml(it) for it in linux_devices()] if system == "Linux" else []
    found += [it for it in others if not (has_nvml and it.device.vendor == NVIDIA)]
    return _numbered([*found, DetectedDevice(processor())])


def has_windows() -> bool:
    return platform.system() == "Windows" or windows.in_wsl()


def read_pool(name: str) -> Pool:
    """Return the pool's current total and available memory."""
    if name in (HOST_RAM, WINDOWS_RAM):
        return host_ram() if name == HOST_RAM else windows_ram()
    return next((pool for pool in survey().vram if pool.name == name), Pool(name, None, None))


def _without_nvml(found: DetectedDevice) -> DetectedDevice:
    if found.device.vendor != NVIDIA:
        return found
    return replace(found, device=replace(found.device, problem=_NO_NVML))


def _numbered(found: list[DetectedDevice]) -> Survey:
    counts: Counter[str] = Counter()
    devices, vram = [], []
    for each in found:
        kind = each.device.kind
        device = replace(each.device, id=f"{kind}:{counts[kind]}")
        if kind == "gpu_discrete":
            device = replace(device, pool=f"vram:{counts[kind]}")
            vram.append(Pool(device.pool, each.total_bytes, each.available_bytes))
        counts[kind] += 1
        devices.append(device)
    return Survey(tuple(devices), tuple(vram))


def _cuda_candidates(gpus: list[HostDevice], number: int) -> tuple[list[HostDevice], int]:
    """Return the GPUs that a CUDA index may refer to, and the index among same-named GPUs.

    CUDA numbers only the visible GPUs, fastest first. NVML numbers all GPUs in bus order.
    """
    visible = "".join(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[number : number + 1])
    if visible.startswith("GPU-"):
        return [it for it in gpus if (it.uuid or "").startswith(visible)] or gpus, 0
    number = int(visible) if visible.isdigit() else number
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" and number < len(gpus):
        return [gpus[number]], 0
    return gpus, number
