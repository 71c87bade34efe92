"""Signals for slowdowns without load: thermal throttling and a change of power source."""

import re
from pathlib import Path

from ...machine import nvml, osfiles
from ...machine.osfiles import SYSFS, Unreadable, read_number, required_number
from ...machine.resources import read_battery
from .signal import Signal

# Cooling devices that slow a processor down. Fans are not included.
_SLOWING = re.compile(r"processor|cpufreq|devfreq|powerclamp|idle-|-balanced", re.IGNORECASE)
_PI_FLAGS = "devices/platform/soc*/*firmware/get_throttled"
_PI_SLOWED_NOW = 0b1110  # Frequency capped, throttled, or at the soft temperature limit.


class ThermalSignal(Signal):
    shows_load = False

    def __init__(self, sysfs: Path = SYSFS) -> None:
        counters = sysfs.glob("devices/system/cpu/cpu[0-9]*/thermal_throttle/*_throttle_count")
        self._counters = [path for path in counters if read_number(path) is not None]
        self._coolers = {
            device / "cur_state": kind
            for device in sysfs.glob("class/thermal/cooling_device*")
            if _SLOWING.search(kind := osfiles.read(device / "type"))
            and read_number(device / "cur_state") is not None
        }
        self._pi_flags = list(sysfs.glob(_PI_FLAGS))
        self._gpus = nvml.gpus_that_answer(nvml.is_slowed_by_heat)
        if not (self._counters or self._coolers or self._pi_flags or self._gpus):
            raise Unreadable("nothing here reports throttling")
        self._events = sum(map(required_number, self._counters))

    def sample(self) -> list[str]:
        before, self._events = self._events, sum(map(required_number, self._counters))
        slowed = ["the CPU"] if self._events > before else []
        slowed += [kind for file, kind in self._coolers.items() if required_number(file) > 0]
        slowed += ["the SoC" for it in self._pi_flags if required_number(it, 16) & _PI_SLOWED_NOW]
        slowed += [f"GPU {n}" for n, gpu in self._gpus.items() if nvml.is_slowed_by_heat(gpu)]
        return [f"throttled: {', '.join(dict.fromkeys(slowed))}"] if slowed else []


class PowerSignal(Signal):
    shows_load = False

    def __init__(self) -> None:
        self._source = _power_source()

    def sample(self) -> list[str]:
        before, self._source = self._source, _power_source()
        return [] if before == self._source else [f"changed from {before} to {self._source}"]


def _power_source() -> str:
    plugged_in, _ = read_battery()
    if plugged_in is None:
        raise Unreadable("no battery here reports its source")
    return "the mains" if plugged_in else "the battery"
