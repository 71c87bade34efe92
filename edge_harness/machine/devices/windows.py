"""List the devices and RAM of Windows, natively or from WSL."""

import base64
import platform
import re
import shutil
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from ...worker import dxcore
from .. import windows
from ..hardware import HOST_RAM, QUALCOMM, VENDORS, WINDOWS_RAM, DetectedDevice, HostDevice, Pool
from ..osfiles import Unreadable
from ..tools import output_of
from .linux import NPU_IDS

T = TypeVar("T")

_POWERSHELL = "/mnt/c/Windows/System32/WindowsPowerShell/v1.0/powershell.exe"
_TIMEOUT_S = 30


class _Memory(msgspec.Struct, rename="pascal"):
    total_visible_memory_size: int
    free_physical_memory: int
    """The free RAM in KiB. The standby list, which is Windows' page cache, counts as free."""


class _Entity(msgspec.Struct):
    name: str | None = msgspec.field(name="Name")
    id: str = msgspec.field(name="PNPDeviceID")
    error: int | None = msgspec.field(name="ConfigManagerErrorCode")


def windows_gpus() -> Iterator[DetectedDevice]:
    for adapter in dxcore.adapters():
        kind = "gpu_integrated" if adapter.is_integrated else "gpu_discrete"
        vendor = VENDORS.get(adapter.vendor_id)
        device = HostDevice(kind, adapter.name, _ram_pool(), vendor, driver=adapter.driver)
        vram = () if adapter.is_integrated else (adapter.dedicated_bytes, adapter.budget_bytes)
        yield DetectedDevice(device, *vram)


def windows_npus() -> Iterator[DetectedDevice]:
    # An NPU with no driver, or an early driver, is not in the ComputeAccelerator class.
    known = (f"%VEN_{vendor:04X}&DEV_{it:04X}%" for vendor, ids in NPU_IDS.items() for it in ids)
    wanted = " OR ".join(
        ["PNPClass='ComputeAccelerator'", *(f"PNPDeviceID LIKE '{it}'" for it in known)]
    )
    for entity in _instances(f'Win32_PnPEntity -Filter "{wanted}"', _Entity):
        pci = re.search(r"VEN_([0-9A-F]{4})", entity.id)
        vendor = VENDORS.get(int(pci[1], 16)) if pci else QUALCOMM if "QCOM" in entity.id else None
        problem = f"Device Manager reports problem code {entity.error}. Install the NPU's driver."
        name = entity.name or "NPU"
        yield DetectedDevice(
            HostDevice("npu", name, _ram_pool(), vendor, problem=problem if entity.error else None)
        )


def windows_ram() -> Pool:
    for memory in _instances("Win32_OperatingSystem", _Memory):
        sizes = memory.total_visible_memory_size << 10, memory.free_physical_memory << 10
        return Pool(WINDOWS_RAM, *sizes)
    return Pool(WINDOWS_RAM, None, None)


def _ram_pool() -> str:
    return WINDOWS_RAM if windows.in_wsl() else HOST_RAM


def _instances(query: str, row: type[T]) -> list[T]:
    columns = ",".join(field.encode_name for field in msgspec.structs.fields(row))  # type: ignore[arg-type]
    rows: Any = list[row]  # type: ignore[valid-type]
    try:
        answer = _powershell(f"@(Get-CimInstance {query} | Select-Object {columns})")
        return msgspec.json.decode(base64.b64decode(answer), type=rows)  # type: ignore[no-any-return]
    except (Unreadable, ValueError, msgspec.DecodeError):
        return []


def _powershell(expression: str) -> bytes:
    """Evaluate a PowerShell expression and return its value as Base64-encoded JSON.

    Base64 in both directions avoids problems with quoting and code pages.
    """
    if platform.system() != "Windows" and not windows.has_interop():
        return b""
    script = (
        f"$json = ConvertTo-Json -InputObject {expression}; "
        "[Convert]::ToBase64String([Text.Encoding]::UTF8.GetBytes($json))"
    )
    program = shutil.which("powershell.exe") or _POWERSHELL
    encoded = base64.b64encode(script.encode("utf-16-le")).decode()
    options = "-NoProfile", "-NonInteractive", "-EncodedCommand"
    return output_of(program, *options, encoded, timeout_s=_TIMEOUT_S, check=False)
