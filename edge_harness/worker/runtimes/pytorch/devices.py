"""PyTorch's devices: the CPU, CUDA and DirectML. PyTorch is imported only when needed."""

import importlib.util
import re
import runpy
from importlib import metadata
from pathlib import Path
from typing import Any

from ...wire.device import Device, InspectionRequest, ProviderChoice

# torch-directml reports only an adapter's name, so the name decides the kind.
_DISCRETE_NAME = re.compile(
    r"NVIDIA|Radeon(\(TM\))? (RX|Pro|PRO) (?!Vega \d+ G)|Arc\S* (Pro )?[AB]\d"
)
_SOFTWARE_NAME = "Microsoft Basic Render"


def list_devices(request: InspectionRequest) -> list[Device]:
    """Return the provider's devices. Raise LookupError if the wrong build is installed."""
    if request.provider.name == "directml":
        return _directml_devices()
    if request.provider.name == "cuda":
        return _cuda_devices()
    if "vllm" in request.modules and _built_for_cuda() and "cpu" not in metadata.version("vllm"):
        raise LookupError("the installed vllm is built for CUDA, and has no CPU kernels")
    return [Device("cpu")]


def open_device(provider: ProviderChoice, threads: int) -> Any:
    import torch

    torch.set_num_threads(threads)
    index = int(provider.device.id)
    if provider.name == "directml":
        import torch_directml

        return torch_directml.device(index)
    if provider.name == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # TF32 would break float32 parity.
        return torch.device("cuda", index)
    return torch.device("cpu")


def device_peak_bytes(device: Any) -> int | None:
    """Return the peak memory that PyTorch reserved on a CUDA GPU, or None for other devices."""
    import torch

    return int(torch.cuda.max_memory_reserved(device)) if device.type == "cuda" else None


def _built_for_cuda() -> bool:
    found = importlib.util.find_spec("torch")
    assert found
    return bool(runpy.run_path(str(Path(str(found.origin)).with_name("version.py")))["cuda"])


def _cuda_devices() -> list[Device]:
    if not _built_for_cuda():
        raise LookupError("the installed torch is built without CUDA")
    import torch

    devices = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        kind = "gpu_integrated" if gpu.is_integrated else "gpu_discrete"
        devices.append(Device(kind, str(index), gpu.name, provider_version=torch.version.cuda))
    return devices


def _directml_devices() -> list[Device]:
    import torch_directml

    devices = []
    for index in range(torch_directml.device_count()):
        name = torch_directml.device_name(index).rstrip("\0 ")
        kind = "gpu_discrete" if _DISCRETE_NAME.search(name) else "gpu_integrated"
        devices.append(Device(kind, str(index), name, emulated=_SOFTWARE_NAME in name))
    return devices
