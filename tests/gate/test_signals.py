"""The machine's signals and its energy. Hardware that a test host lacks is played by its files."""

import itertools
import os
import socket
import subprocess
import sys
import time
from collections import namedtuple
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from edge_harness.bench.energy import EnergyMeter
from edge_harness.config.settings import Settings
from edge_harness.gate.signals import cpu as signal_cpu
from edge_harness.gate.signals import gpu as signal_gpu
from edge_harness.gate.signals import opening as signal_set
from edge_harness.gate.signals.cpu import CpuSignal
from edge_harness.gate.signals.health import PowerSignal, ThermalSignal
from edge_harness.gate.signals.opening import open_signals
from edge_harness.machine.listeners import find_server_processes, runs_on_this_host
from edge_harness.machine.osfiles import Unreadable
from edge_harness.machine.processes import ProcessTree

from ..support.commands import eventually
from ..support.signals import busy_loop

STRANGER = 2**22 + 1  # Past the highest pid.
Times = namedtuple("Times", "user system idle steal")


@pytest.fixture
def write(tmp_path):
    def write_files(folder, **files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(f"{content}\n")

    return write_files


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """No GPU, until a test gives this one its answers to NVML's queries."""
    answers = {}

    def answer(query):
        if isinstance(found := answers.get(query, pynvml.NVMLError_NotSupported()), Exception):
            raise found
        return found

    for query in (
        *("ProcessUtilization", "UtilizationRates"),
        *("CurrentClocksThrottleReasons", "TotalEnergyConsumption"),
    ):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{query}", lambda *_, it=query: answer(it))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda _: "handle")
    monkeypatch.setattr(signal_gpu, "sees_the_hosts_pids", lambda: True)
    return answers


def test_a_busy_loop_in_another_process_is_found_and_named(monkeypatch):
    monkeypatch.setattr(signal_cpu, "_MAX_NAMES", 1000)  # However busy this host is otherwise.
    monkeypatch.setattr(signal_cpu, "_MIN_SHARE_TO_NAME", 0)
    signal = CpuSignal(ProcessTree([]), max_cores=0.01)
    with busy_loop() as loop:
        assert eventually(lambda: psutil.Process(loop.pid).cpu_times().user > 0.25, 30)
        assert f"(pid {loop.pid})" in signal.sample()[0]


@pytest.mark.parametrize(
    ("working", "ours", "stolen", "complaint"),
    [
        (100, 100, 0, None),
        (100, 0, 0, "other processes used"),
        (0, 0, 100, "stolen"),
        (0, 200, 100, "stolen"),
    ],
)
def test_foreign_cpu_is_busy_time_minus_own_time_plus_steal(
    monkeypatch, working, ours, stolen, complaint
):
    readings = iter([Times(1, 1, 1, 1), Times(1 + working, 1, 500, 1 + stolen)])
    monkeypatch.setattr(psutil, "cpu_times", lambda: next(readings))
    found = CpuSignal(SimpleNamespace(take_cpu_s=lambda: ours, pids=set), None).sample()
    assert complaint in found[0] if complaint else not found


@pytest.mark.parametrize(("ticks", "is_busy"), [([0, 0, 1, 0, 0] * 20, False), ([1] * 100, True)])
def test_samples_shorter_than_a_tick_neither_hide_load_nor_invent_it(monkeypatch, ticks, is_busy):
    used = enumerate(itertools.accumulate([0, *[0] * 50, *ticks]))
    readings = ((number / 100, total / 100, 0) for number, total in used)
    monkeypatch.setattr(signal_cpu, "_read_machine", lambda: next(readings))
    signal = CpuSignal(ProcessTree([]), max_cores=0.25)
    samples = [bool(signal.sample()) for _ in range(150)]
    assert set(samples[-80:]) == {is_busy}


def test_own_time_includes_a_grandchild_that_ran_between_two_samples():
    burn = "import time\nwhile time.process_time() < 0.2: pass"
    parent = (
        f"import subprocess as s, sys; input(); s.run([sys.executable, '-Sc', {burn!r}]); input(1)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-Sc", parent], **pipes) as process:
        tree = ProcessTree([process.pid])
        process.stdin.write(b"\n")
        process.stdout.read(1)
        used_s, again_s = tree.take_cpu_s(), tree.take_cpu_s()
        process.stdin.write(b"\n")
    assert 0.17 < used_s < 0.4
    assert again_s < 0.03


def test_a_process_that_starts_later_joins_its_parents_tree():
    tree = ProcessTree([os.getpid()])
    with busy_loop() as loop:
        assert loop.pid in tree.pids()
    assert not {loop.pid, os.getppid()} & tree.pids()


@pytest.mark.parametrize(("loads_server", "is_ours"), [(True, True), (None, True), (False, False)])
def test_a_server_beside_a_local_route_is_foreign_load(monkeypatch, loads_server, is_ours):
    roots = set()
    monkeypatch.setattr(signal_set, "find_server_processes", lambda _: {-7})
    monkeypatch.setattr(
        signal_set, "ProcessTree", lambda given: roots.update(given) or ProcessTree([])
    )
    open_signals(Settings(url="127.0.0.1:1", signals=("cpu",)), loads_server)
    assert (-7 in roots) == is_ours


def test_a_server_is_found_from_its_port_or_else_cpu_is_blind():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = Settings(url=f"127.0.0.1:{listener.getsockname()[1]}", signals=("cpu",))
        assert find_server_processes(settings.url) == {os.getpid()}
        assert not open_signals(settings, loads_server=True)[0]["cpu"].blind
    assert "not found" in open_signals(settings, loads_server=True)[0]["cpu"].blind
    assert not open_signals(settings, loads_server=False)[0]["cpu"].blind
    with pytest.raises(Unreadable, match="another host"):
        find_server_processes("http://192.0.2.1:8000")  # Compared with ours, never contacted.


def test_a_tunnel_is_not_taken_for_the_server(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"127.0.0.1:{listener.getsockname()[1]}"
        assert runs_on_this_host(url)
        monkeypatch.setattr(psutil.Process, "name", lambda _: "ssh")
        assert not runs_on_this_host(url)


def test_a_server_in_a_container_is_found_behind_dockers_proxy(write, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "net_connections", lambda _: [])
    proxy = "/usr/bin/docker-proxy -proto tcp -host-port 8000 -container-ip 172.17.0.2"
    write("10", cmdline=proxy.replace(" ", "\0"))
    for pid, address in {
        10: "172.17.0.1",
        20: "172.17.0.2",
        21: "172.17.0.2",
        30: "172.17.0.20",
    }.items():
        write(f"{pid}/net", fib_trie=f"     |-- {address}\n        /32 host LOCAL")

    assert find_server_processes("127.0.0.1:8000", tmp_path) == {20, 21}
    with pytest.raises(Unreadable):
        find_server_processes("127.0.0.1:8001", tmp_path)


@pytest.mark.parametrize(
    ("other", "found"),
    [(("runner", 20), {20}), (("ssh", 20), None), (("bash", 1), None)],
    ids=["a service", "a tunnel", "a person's account"],
)
def test_another_accounts_server_is_found_by_its_sockets_owner(
    write, tmp_path, monkeypatch, other, found
):
    monkeypatch.setattr(psutil, "net_connections", lambda _: [])
    listener = "0: 0100007F:2CAA 00000000:0000 0A 00000000:00000000 00:00000000 00000000 997 0 5"
    write("net", tcp=f"sl local_address rem_address st\n{listener}")
    processes = {1: ("init", 0, 0), 20: ("ollama", 1, 997), 21: (*other, 997)}
    for pid, (name, parent, uid) in processes.items():
        write(str(pid), status=f"Name:\t{name}\nPPid:\t{parent}\nUid:\t{uid}\t{uid}\t{uid}\t{uid}")

    if found:
        assert find_server_processes("127.0.0.1:11434", tmp_path) == found
    with pytest.raises(Unreadable):
        find_server_processes(f"127.0.0.1:{11435 if found else 11434}", tmp_path)


def test_only_other_processes_work_on_a_gpu_counts(gpu, tmp_path):
    def work(pid, percent):
        return SimpleNamespace(pid=pid, smUtil=percent, timeStamp=1)

    gpu["ProcessUtilization"] = pynvml.NVMLError_NotFound()
    signal = signal_gpu.gpu_signal(ProcessTree([os.getpid()]), tmp_path)
    assert (signal.blind, signal.sample()) == (None, [])
    gpu["ProcessUtilization"] = [work(os.getpid(), 99), work(STRANGER, 0)]
    assert signal.sample() == []
    gpu["ProcessUtilization"] = [work(STRANGER, 40)]
    assert signal.sample() == [f"other processes used 40% of GPU 0: pid {STRANGER}"]
    gpu["ProcessUtilization"] = pynvml.NVMLError_GpuIsLost()
    with pytest.raises(Unreadable):
        signal.sample()


def test_a_gpu_that_names_no_process_is_watched_as_a_whole(gpu, write, tmp_path):
    with pytest.raises(Unreadable):
        signal_gpu.gpu_signal(ProcessTree([]), tmp_path)
    gpu["UtilizationRates"] = SimpleNamespace(gpu=1)
    write("devices/platform/gpu.0", load=30)
    signal = signal_gpu.gpu_signal(ProcessTree([]), tmp_path)
    assert signal.blind
    assert signal.sample() == []
    gpu["UtilizationRates"].gpu = 50
    write("devices/platform/gpu.0", load=990)
    assert [busy[-8:] for busy in signal.sample()] == ["50% busy", "99% busy"]


@pytest.mark.parametrize(
    ("folder", "cool", "hot"),
    [
        (
            "devices/system/cpu/cpu0/thermal_throttle",
            {"core_throttle_count": 7},
            {"core_throttle_count": 8},
        ),
        (
            "class/thermal/cooling_device1",
            {"type": "cpufreq-cpu0", "cur_state": 0},
            {"cur_state": 2},
        ),
        ("devices/platform/soc/soc:firmware", {"get_throttled": 50000}, {"get_throttled": 50004}),
    ],
)
def test_throttling_is_seen_and_a_fan_is_not_throttling(write, tmp_path, folder, cool, hot):
    write("class/thermal/cooling_device0", type="pwm-fan", cur_state=3)
    with pytest.raises(Unreadable):
        ThermalSignal(tmp_path)
    write(folder, **cool)
    signal = ThermalSignal(tmp_path)
    assert signal.sample() == []
    write(folder, **hot)
    assert signal.sample()[0].startswith("throttled")


def test_a_gpu_at_its_power_cap_is_not_throttled_by_heat(gpu, tmp_path):
    gpu["CurrentClocksThrottleReasons"] = pynvml.nvmlClocksEventReasonSwPowerCap
    signal = ThermalSignal(tmp_path)
    assert signal.sample() == []
    gpu["CurrentClocksThrottleReasons"] = pynvml.nvmlClocksEventReasonHwThermalSlowdown
    assert signal.sample() == ["throttled: GPU 0"]


def test_a_change_of_power_source_is_seen(monkeypatch):
    battery = SimpleNamespace(power_plugged=True, percent=80)
    monkeypatch.setattr(psutil, "sensors_battery", lambda: battery)
    signal = PowerSignal()
    assert signal.sample() == []
    battery.power_plugged = False
    assert [signal.sample(), signal.sample()] == [["changed from the mains to the battery"], []]


def test_energy_adds_the_gpu_and_the_package_across_a_wrap(gpu, write, tmp_path):
    package = "class/powercap/intel-rapl:0"
    write(package, name="package-0", energy_uj=9_000_000, max_energy_range_uj=10_000_000)
    write(f"{package}:0", name="core", energy_uj=1, max_energy_range_uj=10_000_000)
    assert EnergyMeter.find("gpu_discrete", tmp_path).joules() is None
    gpu["TotalEnergyConsumption"] = 1000
    assert EnergyMeter.find("cpu", tmp_path).sources == ["RAPL package-0"]

    meter = EnergyMeter.find("gpu_discrete", tmp_path)
    before = meter.joules()
    write(package, energy_uj=2_000_000)
    gpu["TotalEnergyConsumption"] = 41_000
    assert meter.joules() - before == pytest.approx(3 + 40)


def test_a_jetsons_rails_are_not_counted_twice(write, tmp_path):
    monitor = "bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1"
    write(monitor, in1_label="VDD_IN", in1_input=5000, curr1_input=2000)
    write(monitor, in2_label="VDD_CPU_GPU_CV", in2_input=5000, curr2_input=1000)
    meter = EnergyMeter.find("gpu_integrated", tmp_path)
    earliest, before, latest = time.perf_counter(), meter.joules(), time.perf_counter()
    time.sleep(0.02)
    shortest_s, joules = time.perf_counter() - latest, meter.joules() - before

    assert 10 * shortest_s <= joules <= 10 * (time.perf_counter() - earliest)
    write(monitor, curr1_input="")
    assert meter.joules() is None
    write(monitor, curr1_input=2000)
    assert [meter.joules(), meter.joules()] == [None, None]
