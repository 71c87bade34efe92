import sys
from types import SimpleNamespace

import pytest

from edge_harness.worker.inspection import examine
from edge_harness.worker.runtimes.pytorch import devices as torch_devices
from edge_harness.worker.wire.device import InspectionRequest, ProviderChoice

ADAPTERS = {
    "AMD Radeon(TM) 890M Graphics\0": "gpu_integrated",
    "AMD Radeon(TM) RX Vega 10 Graphics": "gpu_integrated",
    "Intel(R) Arc(TM) 140V GPU (16GB)": "gpu_integrated",
    "Intel(R) Arc(TM) A770 Graphics": "gpu_discrete",
    "AMD Radeon RX 7900 XTX": "gpu_discrete",
    "NVIDIA GeForce RTX 4060 Laptop GPU": "gpu_discrete",
    "Microsoft Basic Render Driver": "emulated",
}


def test_directml_adapters_are_told_apart_by_name(monkeypatch):
    fake = SimpleNamespace(device_count=ADAPTERS.__len__, device_name=[*ADAPTERS].__getitem__)
    monkeypatch.setitem(sys.modules, "torch_directml", fake)
    found = torch_devices.list_devices(InspectionRequest([], ProviderChoice("directml"), None))

    assert ["emulated" if it.emulated else it.kind for it in found] == [*ADAPTERS.values()]
    assert found[0].name == "AMD Radeon(TM) 890M Graphics"


@pytest.mark.parametrize(
    ("provider", "for_cuda", "problem"),
    [("cuda", False, "built without CUDA"), ("cpu", True, "built for CUDA")],
)
def test_the_wrong_build_is_named(monkeypatch, provider, for_cuda, problem):
    monkeypatch.setattr(torch_devices, "_built_for_cuda", lambda: for_cuda)
    monkeypatch.setattr(torch_devices.metadata, "version", lambda _: "0.32.0")
    monkeypatch.setattr("importlib.util.find_spec", bool)

    request = InspectionRequest(["vllm"], ProviderChoice(provider), "pytorch.devices:list_devices")
    assert problem in examine(request).problem
