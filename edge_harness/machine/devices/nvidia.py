"""NVIDIA's GPUs, through NVML, and a Jetson's through its device tree."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import pynvml

from .. import osfiles
from ..hardware import NVIDIA, Found, HostDevice

# NVML came to Jetsons only with JetPack 6, and answers few questions there.
_TEGRAS = {
    "210": ("Tegra X1", 5.3),
    "186": ("Tegra X2", 6.2),
    "194": ("Xavier", 7.2),
    "234": ("Orin", 8.7),
    "264": ("Thor", 11.0),
}


def nvidia_gpus() -> list[Found]:
    with _handles() as handles:
        found = list(map(_describe, handles))
    if not (tegra := _tegra()):
        return found
    own = [it for it in found if it.device.kind == "gpu_integrated" or "nvgpu" in it.device.name]
    driver = own[0].device.driver if own else None
    return [Found(replace(tegra, driver=driver)), *(it for it in found if it not in own)]


def vram_of(pids: Collection[int]) -> int | None:
    """What these processes hold now. None if NVML does not say, as under WSL and Windows."""
    with _handles() as handles:
        listed = [_ask(pynvml.nvmlDeviceGetComputeRunningProcesses, each) for each in handles]
    used = [it.usedGpuMemory for each in listed for it in each or () if it.pid in pids]
    return sum(used) if used and None not in used else None


@contextlib.contextmanager
def _handles() -> Iterator[list[Any]]:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError, OSError):
        yield []
        return
    try:
        numbers = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, number) for number in numbers]
        yield [handle for handle in handles if handle is not None]
    finally:
        _ask(pynvml.nvmlShutdown)


def _describe(handle: Any) -> Found:
    memory = problem = None
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:  # That is unified memory's answer.
            problem = f"NVML cannot read its memory ({error}). See what nvidia-smi says."
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    vram = (memory.total, memory.free) if memory and memory.total else ()
    device = HostDevice(
        "gpu_discrete" if vram or problem else "gpu_integrated",
        _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        vendor=NVIDIA,
        driver=_ask(pynvml.nvmlSystemGetDriverVersion),
        problem=problem,
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle),
        compute_capability=capability and float("{}.{}".format(*capability)),
    )
    return Found(device, *vram)


def _tegra() -> HostDevice | None:
    chip = re.search(r"nvidia,tegra(\d+)", osfiles.read("proc/device-tree/compatible"))
    if not chip:
        return None
    name, capability = _TEGRAS.get(chip[1], (f"Tegra {chip[1]}", None))
    return HostDevice(
        "gpu_integrated", f"NVIDIA {name}", vendor=NVIDIA, compute_capability=capability
    )


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None
