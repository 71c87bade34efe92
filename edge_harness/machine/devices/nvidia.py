"""Detect NVIDIA GPUs through NVML, and a Jetson's GPU through the device tree."""

import re

from .. import nvml, osfiles
from ..hardware import NVIDIA, DetectedDevice, HostDevice

# Jetsons have NVML only since JetPack 6, and it supports few queries there.
_TEGRAS = {
    "210": ("Tegra X1", 5.3),
    "186": ("Tegra X2", 6.2),
    "194": ("Xavier", 7.2),
    "234": ("Orin", 8.7),
    "264": ("Thor", 11.0),
}


def nvidia_gpus() -> list[DetectedDevice]:
    found = list(map(nvml.describe, nvml.gpus_that_answer().values()))
    if not (chip := re.search(r"nvidia,tegra(\d+)", osfiles.read("proc/device-tree/compatible"))):
        return found
    name, capability = _TEGRAS.get(chip[1], (f"Tegra {chip[1]}", None))
    own = [it for it in found if it.device.kind == "gpu_integrated" or "nvgpu" in it.device.name]
    tegra = HostDevice(
        "gpu_integrated",
        f"NVIDIA {name}",
        vendor=NVIDIA,
        driver=own[0].device.driver if own else None,
        compute_capability=capability,
    )
    return [DetectedDevice(tegra), *(it for it in found if it not in own)]
