import platform

import pynvml
import pytest

from edge_harness.machine.devices.linux import drm_bytes
from edge_harness.machine.devices.survey import read_pool, survey
from edge_harness.machine.hardware import Pool
from edge_harness.machine.nvml import vram_of
from edge_harness.worker.wire.device import Device

from ..support.hosts import GIB, Host, pci

DISPLAY = "0x030000"


@pytest.fixture
def host(monkeypatch, tmp_path):
    return Host(monkeypatch, tmp_path / "root")


def listed():
    return [(it.id, it.vendor, it.pool) for it in survey(all_npus=True).devices]


def test_a_ryzen_ai_laptop_under_wsl_also_lists_windows_devices(host):
    host.ryzen_laptop_under_wsl()
    discrete, integrated, _, cpu = survey(all_npus=True).devices

    assert listed() == [
        ("gpu_discrete:0", "NVIDIA", "vram:0"),
        ("gpu_integrated:0", "AMD", "windows_ram"),
        ("npu:0", "AMD", "windows_ram"),
        ("cpu:0", None, "host_ram"),
    ]
    assert (discrete.compute_capability, discrete.driver) == (12.0, "591.74")
    assert (integrated.name, integrated.driver) == (
        "AMD Radeon(TM) 890M Graphics",
        "32.0.21030.2001",
    )
    assert cpu.instruction_sets == ("avx", "avx2", "avx512_bf16", "fma")
    free = [
        read_pool(name).available_bytes // GIB for name in ("host_ram", "windows_ram", "vram:0")
    ]
    assert free == [26, 9, 22]


def test_windows_gives_the_vram_of_other_vendors_and_an_npus_problem(host):
    npu = {"Name": None, "PNPDeviceID": r"PCI\VEN_8086&DEV_7D1D\3", "ConfigManagerErrorCode": 28}
    host.wsl(Win32_PnPEntity=[npu]).dxcore(("Intel(R) Arc(TM) B580", 0x8086, 12 * GIB, False, GIB))

    assert survey().vram == (Pool("vram:0", 12 * GIB, GIB),)
    assert "problem code 28" in survey(all_npus=True).of_kind("npu")[0].problem
    assert read_pool("windows_ram") == Pool("windows_ram", None, None)


@pytest.mark.parametrize(
    ("chip", "nvml", "capability"),
    [
        ("194", None, 7.2),
        ("234", ("Orin (nvgpu)", (8, 7)), 8.7),
        ("264", ("NVIDIA Thor", (11, 0)), 11),
    ],
)
def test_a_jetson_has_one_pool_whatever_nvml_answers(host, chip, nvml, capability):
    host.jetson(chip)
    if nvml:
        host.nvml("540.4.0", nvml)

    assert listed() == [("gpu_integrated:0", "NVIDIA", "host_ram"), ("cpu:0", None, "host_ram")]
    assert (survey().vram, survey().devices[0].compute_capability) == ((), capability)
    assert survey().devices[1].name == "NVIDIA Jetson AGX Orin Developer Kit"


def test_linux_tells_integrated_gpus_from_cards(host):
    def vram(total):
        return {"mem_info_vram_total": total * GIB, "mem_info_vram_used": GIB}

    apu = {**vram(96), "hwmon/hwmon4/in1_label": "vddnb"}
    host.files(
        pci("0000:00:02.0", "0x8086", "0x7d55", DISPLAY, "i915")
        | pci("0000:00:0b.0", "0x8086", "0x7d1d", "0x120000", "intel_vpu")
        | pci("0000:00:1f.3", "0x8086", "0x7e28", "0x040380", "snd_hda_intel")
        | pci("0000:03:00.0", "0x1002", "0x744c", DISPLAY, "amdgpu", **vram(24))
        | pci("0000:07:00.0", "0x8086", "0xe20b", DISPLAY, "xe")
        | pci("0000:09:00.0", "0x1a03", "0x2000", DISPLAY, "ast")
        | pci("0000:c5:00.0", "0x1002", "0x1586", "0x038000", "amdgpu", **apu)
    )
    assert [it[:2] for it in listed()[:-1]] == [
        ("gpu_integrated:0", "Intel"),
        ("npu:0", "Intel"),
        ("gpu_discrete:0", "AMD"),
        ("gpu_discrete:1", "Intel"),
        ("gpu_integrated:1", "AMD"),
    ]
    assert survey().vram == (Pool("vram:0", 24 * GIB, 23 * GIB), Pool("vram:1", None, None))


def test_a_container_sees_devices_that_it_was_not_given(host):
    render = {"drm/renderD128/dev": "226:128"}
    host.files(
        pci("0000:00:02.0", "0x8086", "0x7d55", DISPLAY, "i915", **render)
        | pci("0000:01:00.0", "0x10de", "0x2684", DISPLAY, "nvidia")
        | pci("0000:c6:00.1", "0x1022", "0x17f0", "0x118000")
    )
    intel, nvidia, npu, _ = (device.problem for device in survey().devices)
    assert ("--device" in intel, "--gpus" in nvidia, "No driver" in npu) == (True,) * 3

    host.files({"dev/dri/renderD128": ""}).nvml("580.95", ("RTX 4090", (8, 9), GIB, GIB))
    assert [device.problem for device in survey().devices] == [None, None, npu, None]


def test_macos_has_the_cpu_alone(host, monkeypatch):
    host.jetson()
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert listed() == [("cpu:0", None, "host_ram")]


def test_a_runtimes_gpu_is_matched_with_its_own_vram(host, monkeypatch):
    host.nvml("580.95", *[("RTX 4090", (8, 9), GIB, GIB)] * 2, ("RTX 3060", (8, 6), GIB, GIB))

    def pool(number, name):
        return survey().identify(Device("gpu_discrete", number, name), "NVIDIA").pool

    assert [pool("0", "RTX 3060"), pool("0", "RTX 4090"), pool("1", "RTX 4090")] == [
        f"vram:{number}" for number in (2, 0, 1)
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert pool("0", "RTX 4090") == "vram:1"


def test_the_os_counts_a_processs_gpu_memory_or_reports_none(host):
    client = "drm-client-id:\t7\ndrm-memory-vram:\t2048 KiB\ndrm-resident-vram:\t2 MiB\n"
    host.files({f"proc/10/fdinfo/{fd}": client + "drm-resident-gtt:\t512\n" for fd in (3, 4)})
    host.nvml("580.95", ("RTX 4090", (8, 9), GIB, GIB), processes=[(10, 5), (11, 6), (12, None)])

    assert (drm_bytes({10}), drm_bytes({11})) == ((2 << 20) + 512, None)
    assert (vram_of({10, 11}), vram_of({10, 12}), vram_of({13})) == (11, None, None)


@pytest.mark.parametrize(
    ("variables", "pool"),
    [
        ({}, "vram:1"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-2a"}, "vram:2"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "vram:2"),
        ({"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "vram:1"),
    ],
)
def test_cudas_variables_choose_among_identical_gpus(host, monkeypatch, variables, pool):
    host.nvml("580", ("T400", (7, 5), GIB, GIB), *[("RTX 4090", (8, 9), GIB, it) for it in (1, 2)])
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert survey().identify(Device("gpu_discrete", "0", "RTX 4090"), "NVIDIA").pool == pool


def test_a_gpu_whose_memory_cannot_be_read_is_not_taken_for_an_integrated_one(host, monkeypatch):
    def lost(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    host.nvml("580", ("A100", (8, 0), GIB, GIB))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lost)
    (gpu,) = survey().of_kind("gpu_discrete")
    assert "GPU is lost" in gpu.problem
