"""GPUs and NPUs as Linux shows them in sysfs."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from .. import osfiles
from ..hardware import AMD, INTEL, KIND_NAMES, NVIDIA, QUALCOMM, VENDORS, DetectedDevice, HostDevice

NPU_IDS = {0x1022: (0x1502, 0x17F0), 0x8086: (0x7D1D, 0xAD1D, 0x643E, 0xB03E)}
"""PCI device ids of NPUs, by vendor id. They identify an NPU even if it has no driver."""

_DISPLAY_CLASS = "0x03"
_NPU_DRIVERS = ("amdxdna", "intel_vpu")
_BOARD_GPU_DRIVERS = ("panfrost", "panthor", "lima", "v3d", "msm", "adreno", "powervr", "asahi")


def linux_devices() -> Iterator[DetectedDevice]:
    for folder in osfiles.matching("sys/bus/pci/devices/*"):
        vendor, product = (_hexadecimal(folder / name) for name in ("vendor", "device"))
        if product in NPU_IDS.get(vendor, ()) or _driver(folder) in _NPU_DRIVERS:
            yield DetectedDevice(_pci_device(folder, "npu", "accel/accel*"))
        elif vendor in VENDORS and osfiles.read(folder / "class").startswith(_DISPLAY_CLASS):
            yield _gpu(folder, VENDORS[vendor])
    for node in osfiles.matching("sys/class/drm/renderD*"):
        if (driver := _driver(node / "device")) in _BOARD_GPU_DRIVERS:
            yield DetectedDevice(HostDevice("gpu_integrated", f"GPU ({driver})", driver=driver))
    if osfiles.matching("dev/fastrpc-cdsp*"):
        yield DetectedDevice(
            HostDevice("npu", "Qualcomm Hexagon", vendor=QUALCOMM, driver="fastrpc")
        )


def drm_bytes(pids: Collection[int]) -> int | None:
    """Return the GPU memory that these processes use, from the kernel's DRM client statistics."""
    clients: dict[tuple[str, str], int] = {}
    for file in (file for pid in pids for file in osfiles.matching(f"proc/{pid}/fdinfo/*")):
        text = osfiles.read(file)
        # Older amdgpu reports only drm-memory. Newer versions report each value under both names.
        for key in ("resident", "memory"):
            if sizes := re.findall(rf"^drm-{key}-\w+:\s*(\d+) ?([KM]?)", text, re.MULTILINE):
                client = osfiles.entry(file, "drm-pdev"), osfiles.entry(file, "drm-client-id")
                clients[client] = sum(int(n) << {"": 0, "K": 10, "M": 20}[u] for n, u in sizes)
                break
    return sum(clients.values()) or None


def _gpu(folder: Path, vendor: str) -> DetectedDevice:
    total = next(iter(osfiles.numbers(folder / "mem_info_vram_total")), None)
    if vendor == INTEL:
        is_discrete = folder.name.split(":")[-2] != "00"  # An integrated GPU is on the root bus.
    elif vendor == AMD:
        is_discrete = _is_amd_card(folder, total or 0)
    else:
        is_discrete = vendor == NVIDIA
    kind = "gpu_discrete" if is_discrete else "gpu_integrated"
    device = _pci_device(folder, kind, "drm/renderD*")
    if not is_discrete:
        return DetectedDevice(device)
    used = osfiles.numbers(folder / "mem_info_vram_used")
    return DetectedDevice(device, total, total - used[0] if total and used else None)


def _is_amd_card(folder: Path, vram_bytes: int) -> bool:
    """Return whether an AMD GPU is discrete. An APU also reports VRAM, which is reserved RAM."""
    labels = map(osfiles.read, folder.glob("hwmon/hwmon*/in*_label"))
    # amdgpu shows board_info (since Linux 6.7) only on a card, and vddnb only on an APU.
    return (folder / "board_info").exists() or (vram_bytes > 0 and "vddnb" not in labels)


def _pci_device(folder: Path, kind: str, nodes: str) -> HostDevice:
    ids = [_hexadecimal(folder / name) for name in ("vendor", "device")]
    vendor, driver = VENDORS.get(ids[0]), _driver(folder)
    name = osfiles.read(folder / "product_name") or osfiles.read(folder / "vbnv")
    return HostDevice(
        kind,
        name or f"{vendor} {KIND_NAMES[kind]} [{ids[0]:04x}:{ids[1]:04x}]",
        vendor=vendor,
        driver=driver,
        problem=_access_problem(folder, nodes) if driver else "No driver is loaded. Install one.",
    )


def _access_problem(folder: Path, nodes: str) -> str | None:
    for node in folder.glob(nodes):
        name = f"dev/{'dri' if node.parent.name == 'drm' else 'accel'}/{node.name}"
        if not osfiles.locate(name).exists():
            return f"/{name} does not exist. In a container, pass it in with --device."
        if not os.access(osfiles.locate(name), os.R_OK | os.W_OK):
            return f"This user cannot open /{name}. Add the user to the group that owns it."
    return None


def _driver(folder: Path) -> str | None:
    found = re.search(r"^DRIVER=(.+)$", osfiles.read(folder / "uevent"), re.MULTILINE)
    return found[1] if found else None


def _hexadecimal(path: Path) -> int:
    return osfiles.read_number(path, 16) or 0
