"""NVIDIA's GPUs, for the gate's signals and for energy."""

from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml

from .osfiles import Unreadable


@cache
def all_gpus() -> tuple[Any, ...]:
    """None where there is no driver. NVML stays open until the process ends."""
    try:
        pynvml.nvmlInit()
        return tuple(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
    except pynvml.NVMLError:
        return ()


def gpus_that_answer(query: Callable[[Any], object]) -> dict[int, Any]:
    """By their numbers. Which queries work depends on the GPU, the driver and the system."""
    answering = {}
    for number, gpu in enumerate(all_gpus()):
        try:
            query(gpu)
        except Unreadable:
            continue
        answering[number] = gpu
    return answering


def work_since(gpu: Any, stamp_us: int) -> list[Any]:
    """A sample for each process that computed. One that only holds memory has none."""
    return list(_ask("nvmlDeviceGetProcessUtilization", gpu, stamp_us, if_none=[]))


def busy_percent(gpu: Any) -> int:
    return int(_ask("nvmlDeviceGetUtilizationRates", gpu).gpu)


def is_slowed_by_heat(gpu: Any) -> bool:
    """By the query's older name, which every driver has."""
    heat = (
        pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
        | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    )
    return bool(_ask("nvmlDeviceGetCurrentClocksThrottleReasons", gpu) & heat)


def joules(gpu: Any) -> float:
    """Since the driver was loaded."""
    return float(_ask("nvmlDeviceGetTotalEnergyConsumption", gpu)) / 1000


def _ask(query: str, *arguments: object, if_none: object = None) -> Any:
    try:
        return getattr(pynvml, query)(*arguments)
    except pynvml.NVMLError as error:
        # The binding also raises when a list is empty and the driver calls that a success.
        if if_none is not None and error.value in (
            pynvml.NVML_ERROR_NOT_FOUND,
            pynvml.NVML_SUCCESS,
        ):
            return if_none
        raise Unreadable(f"NVML says: {error}") from None
