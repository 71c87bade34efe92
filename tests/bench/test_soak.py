from pathlib import Path

import pytest

from edge_harness.bench.cells import Cell
from edge_harness.bench.soak import Soak
from edge_harness.bench.speeds import Batch, Timeline
from edge_harness.bench.sweep import CellRuns
from edge_harness.machine import nvml
from edge_harness.machine.sensors import find_clock, find_thermometer

BOARD = {
    "class/thermal/thermal_zone0/type": "cpu-thermal",
    "class/thermal/thermal_zone0/temp": "48500",
    "class/hwmon/hwmon0/name": "nvme",
    "class/hwmon/hwmon0/temp1_input": "99000",
    "class/hwmon/hwmon1/name": "k10temp",
    "class/hwmon/hwmon1/temp1_input": "41000",
    "devices/system/cpu/cpufreq/policy0/scaling_cur_freq": "600000",
    "devices/system/cpu/cpufreq/policy4/scaling_cur_freq": "2400000",
    "class/devfreq/17000000.gpu/cur_freq": "918000000",
    "class/devfreq/15340000.vic/cur_freq": "1036800000",
}


@pytest.fixture
def sysfs(monkeypatch):
    monkeypatch.setattr(nvml, "gpus_that_answer", lambda _: {})
    for name, text in BOARD.items():
        Path("sys", name).parent.mkdir(parents=True, exist_ok=True)
        Path("sys", name).write_text(f"{text}\n")
    return Path("sys").absolute()


def add_run(soak, seconds, joules=None):
    batch = Batch([Timeline(0, 0, [seconds] * 100, 8)], duration_s=seconds, joules=joules)
    soak.runs.batches.append(batch)
    soak.add_point(len(soak.runs.batches), [batch])


def test_a_throttled_soak_warns_and_shows_the_heat_the_clock_and_the_power(sysfs):
    soak = Soak(CellRuns(Cell(8, 100, 0, 1)))
    soak.thermometer, soak.clock = find_thermometer("cpu", sysfs), find_clock("cpu", sysfs)
    add_run(soak, 1, joules=12)
    (sysfs / "class/thermal/thermal_zone0/temp").write_text("85000")
    (sysfs / "devices/system/cpu/cpufreq/policy4/scaling_cur_freq").unlink()
    add_run(soak, 4, joules=20)

    evidence = soak.to_json()
    assert soak.samples()["sustained_ratio"] == [0.25]
    assert evidence["warning"].startswith("Warning: the speed fell to 25%")
    assert (
        "temperature 48.5 to 85 °C; clock 2400 to 600 MHz; power 12 to 5 W" in evidence["summary"]
    )


def test_a_steady_soak_without_sensors_has_no_warning_and_says_what_is_missing(sysfs):
    soak = Soak(CellRuns(Cell(8, 100, 0, 1)))
    soak.thermometer, soak.clock = find_thermometer("cpu", Path()), find_clock("cpu", Path())
    add_run(soak, 1)
    add_run(soak, 1.1)

    assert soak.to_json()["warning"] is None
    assert soak.to_json()["summary"].endswith("temperature, clock and power cannot be read")


def test_a_gpu_route_reads_the_gpus_clock(sysfs):
    clock = find_clock("gpu_integrated", sysfs)
    assert (clock.source, clock.read()) == ("GPU", 918)
