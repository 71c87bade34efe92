"""The RAM and the CPU cores that this process is allowed to use."""

import importlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from . import osfiles
from .hardware import HOST_RAM, HostDevice, Pool

_STATUS, _CPUINFO = "proc/self/status", "proc/cpuinfo"
_INSTRUCTION_SETS = re.compile(
    r"avx2?|fma|f16c|avx_vnni|avx512(f|bw|_vnni|_bf16|_fp16)|amx_(bf16|int8|fp16)"
    r"|asimd(dp|hp)?|i8mm|bf16|sve2?|sme2?"
)


def host_ram() -> Pool:
    """Return the RAM pool within the cgroup and NUMA limits. The page cache counts as free."""
    totals, available = zip(_machine_ram(), *_cgroup_ram(), *_numa_ram(), strict=True)
    return Pool(HOST_RAM, min(totals), min(available))


def read_battery() -> tuple[bool | None, float | None]:
    """Return whether the machine is plugged in and its charge in percent, or None for each."""
    try:
        battery = psutil.sensors_battery()
    except (AttributeError, OSError):
        battery = None
    return (battery.power_plugged, battery.percent) if battery else (None, None)


def usable_cores() -> int:
    """Count the physical cores, limited by this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if allowed := _allowed_cpus():
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        limits = [len({osfiles.read(topology.format(cpu)) or cpu for cpu in allowed})]
    elif hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    for folder in _cgroup_folders("cpu"):
        quota = osfiles.numbers(folder / "cpu.max") or [
            *osfiles.numbers(folder / "cpu.cfs_quota_us"),
            *osfiles.numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def processor_name() -> str:
    board = osfiles.read("proc/device-tree/model")  # Arm CPUs report no model name.
    named = board or osfiles.entry(_CPUINFO, "model name")
    return named or platform.processor() or platform.machine()


def processor() -> HostDevice:
    return HostDevice(
        "cpu",
        processor_name(),
        instruction_sets=tuple(sorted(filter(_INSTRUCTION_SETS.fullmatch, _cpu_flags()))),
        cores=usable_cores(),
        numa_nodes=tuple(_usable_nodes()),
    )


def _cpu_flags() -> list[str]:
    if listed := osfiles.entry(_CPUINFO, "(?:flags|Features)"):
        return listed.split()
    # Other systems have no /proc/cpuinfo, so use the CPU features that numpy detected.
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    names = (name.lower().replace("fma3", "fma") for name, has in features.items() if has)
    return [re.sub("^avx512(vnni|bf16|fp16)", r"avx512_\1", name) for name in names]


def _machine_ram() -> tuple[int, int]:
    sizes = _kibibytes("proc/meminfo")
    if "MemAvailable" in sizes:
        return sizes["MemTotal"], sizes["MemAvailable"]
    memory = psutil.virtual_memory()
    return memory.total, memory.available


def _cgroup_ram() -> Iterator[tuple[int, int]]:
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, cache_keys in (
            ("memory.max", "memory.current", "(?:in)?active_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
        ):
            limit = osfiles.numbers(folder / limit_file)
            usage = osfiles.numbers(folder / usage_file)
            if limit and usage:
                stat = osfiles.read(folder / "memory.stat")
                cached = sum(map(int, re.findall(rf"^{cache_keys} (\d+)$", stat, re.MULTILINE)))
                yield limit[0], max(0, min(limit[0], limit[0] - usage[0] + cached))


def _numa_ram() -> Iterator[tuple[int, int]]:
    usable, nodes = _usable_nodes(), _nodes()
    sizes = [_kibibytes(nodes[node] / "meminfo") for node in usable]
    if len(usable) < len(nodes) and sizes and all(sizes):
        free = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
        yield (
            sum(each["MemTotal"] for each in sizes),
            sum(each.get(key, 0) for each in sizes for key in free),
        )


def _usable_nodes() -> list[int]:
    """Return the NUMA nodes whose memory this process can use.

    Runtimes bind memory to the nodes of their cores, so those allowed nodes are preferred.
    """
    nodes, cpus = _nodes(), _allowed_cpus()
    allowed = osfiles.expand(osfiles.entry(_STATUS, "Mems_allowed_list")) & set(nodes) or set(nodes)
    near = {
        node for node in allowed if cpus & osfiles.expand(osfiles.read(nodes[node] / "cpulist"))
    }
    return sorted(near or allowed)


def _nodes() -> dict[int, Path]:
    folders = osfiles.matching("sys/devices/system/node/node[0-9]*")
    return {int(folder.name.removeprefix("node")): folder for folder in folders}


def _allowed_cpus() -> set[int]:
    allowed = osfiles.expand(osfiles.entry(_STATUS, "Cpus_allowed_list"))
    return allowed & (osfiles.expand(osfiles.read("sys/devices/system/cpu/online")) or allowed)


def _kibibytes(path: str | Path) -> dict[str, int]:
    lines = re.findall(r"(\S+):\s+(\d+) kB", osfiles.read(path))
    return {name: int(size) << 10 for name, size in lines}


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup folders (v1 or v2) and their parents. Each may set a limit."""
    for line in osfiles.read("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield Path("sys/fs/cgroup", controllers, folder)
