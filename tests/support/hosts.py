"""Fake hosts, which answer in the formats of the real operating systems and drivers."""

import base64
import ctypes
import json
import platform
import subprocess
from ctypes import POINTER, c_int32, c_size_t, c_uint32, c_void_p
from types import SimpleNamespace

import pynvml

from edge_harness.machine import osfiles, windows
from edge_harness.worker import dxcore

GIB = 1 << 30


def meminfo(total_gib, free_gib, cached_gib=0):
    sizes = {"MemTotal": total_gib, "MemFree": free_gib, "MemAvailable": free_gib + cached_gib}
    return "".join(f"{name}: {size << 20:>14} kB\n" for name, size in sizes.items())


def pci(address, vendor, product, kind, driver=None, **more):
    files = {"vendor": vendor, "device": product, "class": kind, **more}
    files["uevent"] = f"DRIVER={driver}\n" * bool(driver) + f"PCI_SLOT_NAME={address}"
    return {f"sys/bus/pci/devices/{address}/{name}": f"{text}\n" for name, text in files.items()}


class Host:
    """A fake Linux host, which is empty until a test adds files and drivers."""

    def __init__(self, monkeypatch, root):
        self.patch, self.root = monkeypatch, root
        self._alive = []
        monkeypatch.setattr(osfiles, "ROOT", root)
        monkeypatch.setattr(platform, "system", lambda: "Linux")
        monkeypatch.setattr(platform, "release", lambda: "6.8.0-45-generic")
        monkeypatch.setattr(pynvml, "nvmlInit", _refusing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
        self.files({"proc/meminfo": meminfo(16, 12)})

    def files(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(str(content))
        return self

    def nvml(self, driver, *gpus, processes=()):
        """Fake NVML. Each GPU is (name, capability, total, free). Without sizes, queries fail."""

        def memory(gpu):
            if len(gpu) < 4:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return pynvml.c_nvmlMemory_t(total=gpu[2], free=gpu[3])

        running = [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in processes]
        answers = {
            "Init": lambda: None,
            "SystemGetDriverVersion": lambda: driver,
            "DeviceGetCount": lambda: len(gpus),
            "DeviceGetHandleByIndex": gpus.__getitem__,
            "DeviceGetName": lambda gpu: gpu[0],
            "DeviceGetUUID": lambda gpu: f"GPU-{[id(each) for each in gpus].index(id(gpu))}abc",
            "DeviceGetCudaComputeCapability": lambda gpu: gpu[1],
            "DeviceGetMemoryInfo": memory,
            "DeviceGetComputeRunningProcesses": lambda gpu: running,
        }
        for name, answer in answers.items():
            self.patch.setattr(pynvml, f"nvml{name}", answer)
        return self

    def wsl(self, **classes):
        """Fake WSL. `classes` maps each CIM class to the instances that PowerShell returns."""
        run = subprocess.run

        def powershell(command, **options):
            if not command[0].endswith("powershell.exe"):
                return run(command, **options)
            script = base64.b64decode(command[-1]).decode("utf-16-le")
            rows = next((rows for name, rows in classes.items() if name in script), [])
            return SimpleNamespace(stdout=base64.b64encode(json.dumps(rows).encode()) + b"\r\n")

        self.files({"proc/sys/fs/binfmt_misc/WSLInterop": "enabled\n"})
        self.patch.setattr(windows, "BINFMT_MISC", self.root / "proc/sys/fs/binfmt_misc")
        self.patch.setattr(windows, "user_folder", lambda variable: None)
        self.patch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
        self.patch.setattr(subprocess, "run", powershell)
        return self

    def dxcore(self, *adapters):
        """Fake DXCore with real COM method tables, in the order of dxcore_interface.h."""
        made, out = [self._adapter(*each) for each in adapters], POINTER(c_void_p)
        listed = self._object(
            ((c_uint32, c_void_p, out), lambda index, _, place: _give(place, made[index])),
            ((), lambda: len(made)),
        )
        factory = self._object(
            ((c_uint32, c_void_p, c_void_p, out), lambda *given: _give(given[-1], listed))
        )
        create = ctypes.CFUNCTYPE(c_int32, c_void_p, out)(lambda _, place: _give(place, factory))
        load, library = ctypes.CDLL, SimpleNamespace(DXCoreCreateAdapterFactory=create)
        self.patch.setattr(
            ctypes,
            "CDLL",
            lambda name, *a, **k: library if name == dxcore.LIBRARY else load(name, *a, **k),
        )
        return self

    def _adapter(self, name, vendor, dedicated, is_integrated, budget, used=0):
        values = {
            1: (32 << 48 | 21030 << 16 | 2001).to_bytes(8, "little"),
            2: name.encode() + b"\0",
            3: vendor.to_bytes(16, "little"),
            7: dedicated.to_bytes(8, "little"),
            11: bytes([vendor != 0x1414]),
            12: bytes([is_integrated]),
        }
        state = b"".join(each.to_bytes(8, "little") for each in (budget, used, 0, 0))
        return self._object(
            *[((), int)] * 3,
            ((c_uint32, c_size_t, c_void_p), lambda key, _, place: _copy(place, values[key])),
            ((c_uint32, POINTER(c_size_t)), lambda key, size: _give(size, len(values[key]))),
            ((), int),
            ((c_uint32, c_size_t, c_void_p, c_size_t, c_void_p), lambda *a: _copy(a[-1], state)),
        )

    def _object(self, *methods):
        functions = [
            ctypes.CFUNCTYPE(c_int32, c_void_p, *types)(lambda _, *a, body=body: body(*a))
            for types, body in (*[((), int)] * 3, *methods)
        ]
        table = (c_void_p * len(functions))(*(ctypes.cast(it, c_void_p) for it in functions))
        self._alive += [functions, table, ctypes.pointer(table)]
        return ctypes.addressof(self._alive[-1])

    def ryzen_laptop_under_wsl(self):
        nvidia = "NVIDIA GeForce RTX 5090 Laptop GPU"
        cpuinfo = "model name\t: AMD Ryzen AI 9 HX 370\nflags\t\t: fpu fma avx avx2 avx512_bf16\n"
        self.files({"proc/meminfo": meminfo(30, 20, 6), "proc/cpuinfo": cpuinfo})
        self.files(pci("5582:00:00.0", "0x1414", "0x008e", "0x030200", "dxgkrnl"))
        self.nvml("591.74", (nvidia, (12, 0), 24 * GIB, 22 * GIB))
        self.dxcore(
            ("AMD Radeon(TM) 890M Graphics", 0x1002, GIB // 2, True, 30 * GIB),
            (nvidia, 0x10DE, 24 * GIB, False, 23 * GIB),
            ("Microsoft Basic Render Driver", 0x1414, 0, False, 30 * GIB),
        )
        npu = {
            "Name": "NPU Compute Accelerator Device",
            "PNPDeviceID": r"PCI\VEN_1022&DEV_17F0&SUBSYS_17F01022&REV_10\4&2E1A2C3B&0&0142",
            "ConfigManagerErrorCode": 0,
        }
        ram = {"TotalVisibleMemorySize": 62 << 20, "FreePhysicalMemory": 9 << 20}
        return self.wsl(Win32_PnPEntity=[npu], Win32_OperatingSystem=[ram])

    def jetson(self, chip="234", model="NVIDIA Jetson AGX Orin Developer Kit"):
        return self.files(
            {
                "proc/meminfo": meminfo(121, 60, 40),
                "proc/cpuinfo": "Features\t: fp asimd asimddp\n",
                "proc/device-tree/model": f"{model}\0",
                "proc/device-tree/compatible": f"nvidia,p3701-0005\0nvidia,tegra{chip}\0",
            }
        )


def _refusing(code):
    def refuse():
        raise pynvml.NVMLError(code)

    return refuse


def _give(place, value):
    place[0] = value
    return 0


def _copy(place, data):
    ctypes.memmove(place, data, len(data))
    return 0
