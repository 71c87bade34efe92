"""The energy that this machine uses, where it can be read: a Jetson's rails, NVML and RAPL."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

from ..machine import nvml, osfiles
from ..machine.osfiles import SYSFS, Unreadable, read_number, required_number

# Each row adds up to a whole module, with no rail inside another.
_JETSON_RAILS = (
    ("VDD_IN",),  # Orin Nano, Orin NX, Xavier NX
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),  # Thor
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)
_RAIL_INTERVAL_S = 0.1

Counter = Callable[[], float]
"""Joules so far. It raises Unreadable."""


class EnergyMeter:
    """It counts all that its sources draw, the idle power too."""

    def __init__(self, counters: dict[str, Counter]) -> None:
        self.sources, self._counters = list(counters), list(counters.values())
        self._stopping = threading.Event()

    @classmethod
    def find(cls, device_kind: str | None, sysfs: Path = SYSFS) -> Self:
        """Without the device's own meter there is none: the CPU's alone would flatter a GPU.

        A kind of None is unknown, as a server's is, and takes whatever can be read.
        """
        if rails := _find_rails(sysfs):
            return cls({f"rails {'+'.join(rails)}": _Rails(list(rails.values()))})
        gpus = nvml.gpus_that_answer(nvml.joules) if device_kind in ("gpu_discrete", None) else {}
        if device_kind == "gpu_discrete" and not gpus:
            return cls({})
        counters: dict[str, Counter] = {
            f"NVML GPU {number}": partial(nvml.joules, gpu) for number, gpu in gpus.items()
        }
        for zone in sorted(sysfs.glob("class/powercap/intel-rapl:*")):
            name = osfiles.read(zone / "name")  # The other zones are within or around a package.
            if name.startswith("package") and read_number(zone / "energy_uj") is not None:
                counters[f"RAPL {name}"] = _Rapl(zone)
        return cls(counters)

    def start(self) -> None:
        """Keep reading the rails, which report power and not energy, until `stop`."""
        if any(isinstance(counter, _Rails) for counter in self._counters):
            threading.Thread(target=self._keep_reading, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _keep_reading(self) -> None:
        while not self._stopping.wait(_RAIL_INTERVAL_S):
            self.joules()

    def joules(self) -> float | None:
        """Only the difference between two readings has a meaning."""
        try:
            return sum(counter() for counter in self._counters) if self._counters else None
        except Unreadable:
            return None


class _Rapl:
    def __init__(self, zone: Path) -> None:
        self._file, self._wraps_at = zone / "energy_uj", read_number(zone / "max_energy_range_uj")
        self._last_uj, self._wrapped_uj = 0, 0

    def __call__(self) -> float:
        now_uj = required_number(self._file)
        if not self._wraps_at:
            raise Unreadable(f"{self._file} cannot be read")
        self._wrapped_uj += self._wraps_at if now_uj < self._last_uj else 0
        self._last_uj = now_uj
        return (self._wrapped_uj + now_uj) / 1e6


def _find_rails(sysfs: Path) -> dict[str, tuple[Path, Path]]:
    """Return the voltage and current files of the rails that add up to a Jetson, by name."""
    files = {}
    for label in sysfs.glob("bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[1-3]_label"):
        channel = label.name[2]
        pair = label.with_name(f"in{channel}_input"), label.with_name(f"curr{channel}_input")
        if None not in map(read_number, pair):
            files[osfiles.read(label)] = pair
    names = next((row for row in _JETSON_RAILS if files.keys() >= set(row)), ())
    return {name: files[name] for name in names}


class _Rails:
    """Integrates the millivolts and milliamperes of an INA3221, from one call to the next."""

    def __init__(self, files: list[tuple[Path, Path]]) -> None:
        self._files, self._lock = files, threading.Lock()
        self._joules, self._last = 0.0, self._read()

    def __call__(self) -> float:
        with self._lock:
            then, before = self._last
            now, watts = self._last = self._read()
            # One failed reading makes the total NaN for good, since the energy of a gap is unknown.
            self._joules += (before + watts) / 2 * (now - then)
            if math.isnan(self._joules):
                raise Unreadable("a rail dropped out")
            return self._joules

    def _read(self) -> tuple[float, float]:
        """Return the time, and the power in watts or NaN."""
        now = time.perf_counter()
        try:
            return now, sum(math.prod(map(required_number, pair)) for pair in self._files) / 1e6
        except Unreadable:
            return now, math.nan
