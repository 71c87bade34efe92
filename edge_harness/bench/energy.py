"""Measure this machine's energy use from a Jetson's power rails, NVML or RAPL."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

from ..machine import nvml, osfiles
from ..machine.osfiles import SYSFS, Unreadable, read_number, required_number

# The rails in each row add up to the module's total power, and do not overlap.
_JETSON_RAILS = (
    ("VDD_IN",),  # Orin Nano, Orin NX, Xavier NX
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),  # Thor
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)
_RAIL_INTERVAL_S = 0.1

Counter = Callable[[], float]
"""A function that returns the joules used so far, or raises Unreadable."""


class EnergyMeter:
    """The sum of several energy counters. Idle power is included."""

    def __init__(self, counters: dict[str, Counter]) -> None:
        self.sources, self._counters = list(counters), list(counters.values())
        self._stopping = threading.Event()

    @classmethod
    def find(cls, device_kind: str | None, sysfs: Path = SYSFS) -> Self:
        """Return a meter for the device. For an unknown device (None), use every readable counter.

        A discrete GPU without a counter gets an empty meter: CPU energy alone would be too low.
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
            name = osfiles.read(zone / "name")  # Other zones overlap the package zones.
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
        """Return the total so far, or None if unreadable. Only differences are meaningful."""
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
    """An energy counter that integrates an INA3221's voltage and current between calls."""

    def __init__(self, files: list[tuple[Path, Path]]) -> None:
        self._files, self._lock = files, threading.Lock()
        self._joules, self._last = 0.0, self._read()

    def __call__(self) -> float:
        with self._lock:
            then, before = self._last
            now, watts = self._last = self._read()
            # After a failed reading the total stays NaN, because the missed energy is unknown.
            self._joules += (before + watts) / 2 * (now - then)
            if math.isnan(self._joules):
                raise Unreadable("a power rail could not be read")
            return self._joules

    def _read(self) -> tuple[float, float]:
        """Return the time, and the power in watts or NaN."""
        now = time.perf_counter()
        try:
            return now, sum(math.prod(map(required_number, pair)) for pair in self._files) / 1e6
        except Unreadable:
            return now, math.nan
