"""Query NVIDIA's GPUs through NVML. No other module of the controller imports the binding."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import pynvml

from .hardware import NVIDIA, Found, HostDevice
from .osfiles import Unreadable

_HEAT = (
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
)


def gpus_that_answer(query: Callable[[Any], object] = lambda gpu: None) -> dict[int, Any]:
    """Return the handles of the GPUs that support the query, by number. Empty without a driver.

    Which queries work depends on the GPU, the driver and the system. NVML stays open until the
    process ends, so the handles stay valid.
    """
    gpus = {}
    with contextlib.suppress(Unreadable, OSError):
        _ask("Init")
        for number in range(_ask("DeviceGetCount")):
            with contextlib.suppress(Unreadable):
                query(gpu := _ask("DeviceGetHandleByIndex", number))
                gpus[number] = gpu
    return gpus


def describe(gpu: Any) -> Found:
    """Return the GPU's name, driver and memory."""
    memory = problem = None
    try:
        # A GPU with unified memory answers "not supported".
        memory = _ask("DeviceGetMemoryInfo", gpu, none_on=[pynvml.NVML_ERROR_NOT_SUPPORTED])
    except Unreadable as error:
        problem = f"NVML cannot read its memory ({error.__cause__}). See what nvidia-smi says."
    capability = _ask_or_none("DeviceGetCudaComputeCapability", gpu)
    vram = (memory.total, memory.free) if memory and memory.total else ()
    device = HostDevice(
        "gpu_discrete" if vram or problem else "gpu_integrated",
        _ask_or_none("DeviceGetName", gpu) or "NVIDIA GPU",
        vendor=NVIDIA,
        driver=_ask_or_none("SystemGetDriverVersion"),
        problem=problem,
        uuid=_ask_or_none("DeviceGetUUID", gpu),
        compute_capability=capability and float("{}.{}".format(*capability)),
    )
    return Found(device, *vram)


def vram_of(pids: Collection[int]) -> int | None:
    """Return the VRAM that these processes hold. None if NVML does not say, as under Windows."""
    gpus = gpus_that_answer().values()
    listed = (_ask_or_none("DeviceGetComputeRunningProcesses", gpu) for gpu in gpus)
    used = [it.usedGpuMemory for each in listed for it in each or () if it.pid in pids]
    return sum(used) if used and None not in used else None


def work_since(gpu: Any, stamp_us: int) -> list[Any]:
    """Return a sample for each process that computed. One that only holds memory has none."""
    # The binding also raises when the list is empty and the driver calls that a success.
    empty = [pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS]
    return list(_ask("DeviceGetProcessUtilization", gpu, stamp_us, none_on=empty) or ())


def busy_percent(gpu: Any) -> int:
    return int(_ask("DeviceGetUtilizationRates", gpu).gpu)


def is_slowed_by_heat(gpu: Any) -> bool:
    # This is the query's older name, which every driver has.
    return bool(_ask("DeviceGetCurrentClocksThrottleReasons", gpu) & _HEAT)


def joules(gpu: Any) -> float:
    """Return the energy that the GPU has used since the driver was loaded."""
    return float(_ask("DeviceGetTotalEnergyConsumption", gpu)) / 1000


def _ask(query: str, *arguments: object, none_on: Collection[int] = ()) -> Any:
    """Call NVML. An error raises Unreadable, unless its code is in `none_on`."""
    try:
        return getattr(pynvml, f"nvml{query}")(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in none_on:
            raise Unreadable(f"NVML says: {error}") from error
    return None


def _ask_or_none(query: str, *arguments: object) -> Any:
    with contextlib.suppress(Unreadable):
        return _ask(query, *arguments)
