"""Query NVIDIA's GPUs through NVML. No other module of the controller imports the binding."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import pynvml

from .hardware import NVIDIA, DetectedDevice, HostDevice
from .osfiles import Unreadable

_HEAT = (
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
)


def gpus_that_answer(query: Callable[[Any], object] = lambda gpu: None) -> dict[int, Any]:
    """Return the handles of the GPUs that support the query, by index. No driver means no GPUs.

    Which queries work depends on the GPU, the driver and the system. NVML stays open until the
    process ends, so the handles stay valid.
    """
    gpus = {}
    with contextlib.suppress(Unreadable, OSError):
        _call("Init")
        for number in range(_call("DeviceGetCount")):
            with contextlib.suppress(Unreadable):
                query(gpu := _call("DeviceGetHandleByIndex", number))
                gpus[number] = gpu
    return gpus


def describe(gpu: Any) -> DetectedDevice:
    """Return the GPU's name, driver and memory."""
    memory = problem = None
    try:
        # A GPU with unified memory answers "not supported".
        memory = _call("DeviceGetMemoryInfo", gpu, none_on=[pynvml.NVML_ERROR_NOT_SUPPORTED])
    except Unreadable as error:
        problem = f"NVML cannot read the GPU's memory ({error.__cause__}). Check nvidia-smi."
    capability = _call_or_none("DeviceGetCudaComputeCapability", gpu)
    vram = (memory.total, memory.free) if memory and memory.total else ()
    device = HostDevice(
        "gpu_discrete" if vram or problem else "gpu_integrated",
        _call_or_none("DeviceGetName", gpu) or "NVIDIA GPU",
        vendor=NVIDIA,
        driver=_call_or_none("SystemGetDriverVersion"),
        problem=problem,
        uuid=_call_or_none("DeviceGetUUID", gpu),
        compute_capability=capability and float("{}.{}".format(*capability)),
    )
    return DetectedDevice(device, *vram)


def vram_of(pids: Collection[int]) -> int | None:
    """Return the VRAM that these processes use, or None if NVML cannot tell, as on Windows."""
    gpus = gpus_that_answer().values()
    listed = (_call_or_none("DeviceGetComputeRunningProcesses", gpu) for gpu in gpus)
    used = [it.usedGpuMemory for each in listed for it in each or () if it.pid in pids]
    return sum(used) if used and None not in used else None


def work_since(gpu: Any, stamp_us: int) -> list[Any]:
    """Return a utilisation sample for each process that ran GPU work since `stamp_us`."""
    # The binding raises for an empty list even when the driver reports success.
    empty = [pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS]
    return list(_call("DeviceGetProcessUtilization", gpu, stamp_us, none_on=empty) or ())


def busy_percent(gpu: Any) -> int:
    return int(_call("DeviceGetUtilizationRates", gpu).gpu)


def is_slowed_by_heat(gpu: Any) -> bool:
    # Every driver supports this older name of the query.
    return bool(_call("DeviceGetCurrentClocksThrottleReasons", gpu) & _HEAT)


def joules(gpu: Any) -> float:
    """Return the energy that the GPU has used since the driver was loaded."""
    return float(_call("DeviceGetTotalEnergyConsumption", gpu)) / 1000


def celsius(gpu: Any) -> float:
    return float(_call("DeviceGetTemperature", gpu, pynvml.NVML_TEMPERATURE_GPU))


def megahertz(gpu: Any) -> float:
    return float(_call("DeviceGetClockInfo", gpu, pynvml.NVML_CLOCK_SM))


def _call(query: str, *arguments: object, none_on: Collection[int] = ()) -> Any:
    """Call NVML. An error raises Unreadable, unless its code is in `none_on`."""
    try:
        return getattr(pynvml, f"nvml{query}")(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in none_on:
            raise Unreadable(f"NVML says: {error}") from error
    return None


def _call_or_none(query: str, *arguments: object) -> Any:
    with contextlib.suppress(Unreadable):
        return _call(query, *arguments)
