"""Read the temperature and the clock of the processor that runs a model."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import nvml, osfiles
from .osfiles import SYSFS, Unreadable, read_number

# The names of sensors on a processor. Disks, batteries and radios have sensors too.
_PROCESSOR = re.compile(r"cpu|gpu|soc|tj|x86_pkg|coretemp|k10temp|zenpower", re.IGNORECASE)
_GPU_DEVFREQ = re.compile(r"gpu|ga10b|gv11b|mali")


@dataclass(frozen=True)
class Sensor:
    """Several sensors of one kind. The highest reading counts."""

    source: str
    readers: list[Callable[[], float]]

    def read(self) -> float | None:
        """Return the highest reading, or None if no sensor answers."""
        readings = []
        for reader in self.readers:
            with suppress(Unreadable):
                readings.append(reader())
        return max(readings, default=None)


def find_thermometer(device_kind: str | None, sysfs: Path = SYSFS) -> Sensor | None:
    """Return a sensor in °C: an NVIDIA GPU's for a GPU or an unknown device, or else the SoC's."""
    zones = _named(sysfs.glob("class/thermal/thermal_zone*/temp"), "type")
    chips = _named(sysfs.glob("class/hwmon/hwmon*/temp*_input"), "name")
    return _from_nvml(device_kind, nvml.celsius) or _from_files("processor", zones + chips, 1e3)


def find_clock(device_kind: str | None, sysfs: Path = SYSFS) -> Sensor | None:
    """Return a sensor in MHz: the GPU's for a GPU or an unknown device, or else the CPU's."""
    files = sysfs.glob("class/devfreq/*/cur_freq") if _may_be_gpu(device_kind) else ()
    gpu = _from_files("GPU", [it for it in files if _GPU_DEVFREQ.search(it.parent.name)], 1e6)
    cores = sysfs.glob("devices/system/cpu/cpufreq/policy*/scaling_cur_freq")
    return _from_nvml(device_kind, nvml.megahertz) or gpu or _from_files("CPU", cores, 1e3)


def _may_be_gpu(device_kind: str | None) -> bool:
    return device_kind is None or device_kind.startswith("gpu")


def _named(files: Iterable[Path], name_file: str) -> list[Path]:
    return [it for it in files if _PROCESSOR.search(osfiles.read(it.with_name(name_file)))]


def _from_nvml(device_kind: str | None, query: Callable[[object], float]) -> Sensor | None:
    gpus = nvml.gpus_that_answer(query) if _may_be_gpu(device_kind) else {}
    return Sensor("GPU", [partial(query, gpu) for gpu in gpus.values()]) if gpus else None


def _from_files(source: str, files: Iterable[Path], per_unit: float) -> Sensor | None:
    def read(file: Path) -> float:
        return osfiles.required_number(file) / per_unit

    readable = [file for file in files if read_number(file) is not None]
    return Sensor(source, [partial(read, file) for file in readable]) if readable else None
