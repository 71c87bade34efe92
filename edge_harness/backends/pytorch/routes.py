"""PyTorch's routes: one for each kind of device."""

from functools import partial

from ...machine.hardware import NVIDIA
from ...routes.route import (
    LINUX_ARM64,
    LINUX_X64,
    MAC_ARM64,
    MIB,
    WINDOWS_X64,
    ProviderSpec,
    Route,
    Wheels,
)

_provider = partial(ProviderSpec, lister="pytorch.devices:list_devices")
CPU, CUDA = _provider("cpu"), _provider("cuda")
_DIRECTML = _provider("directml", aliases=("privateuseone",))
FLOATS = ("float32", "bfloat16", "float16")
NVIDIA_GPUS = {"gpu_discrete": None, "gpu_integrated": None}
_TRANSFORMERS = ("torch==2.13.0", "transformers==5.27.1")
_WHEELS = Wheels((LINUX_X64, LINUX_ARM64, MAC_ARM64, WINDOWS_X64))
_MODULES = ("torch", "transformers", "numpy")

ROUTES = (
    Route(
        "torch-cpu",
        {"cpu": None},
        _TRANSFORMERS,
        wheels=_WHEELS,
        provider=CPU,
        modules=_MODULES,
        dtypes=FLOATS,
        runtime_reserve=448 * MIB,
    ),
    Route(
        "torch-cuda",
        NVIDIA_GPUS,
        _TRANSFORMERS,
        beyond_setup="NVIDIA's driver; on a Jetson, also JetPack's build of PyTorch",
        wheels=_WHEELS,
        provider=CUDA,
        modules=_MODULES,
        systems=("Windows", "Linux"),
        vendor=NVIDIA,
        dtypes=FLOATS,
        uv_options=("--torch-backend=auto",),
    ),
    Route(
        "torch-dml",
        {"gpu_integrated": None, "gpu_discrete": None},
        ("torch-directml==0.2.5.dev240914", "transformers==4.57.6"),
        beyond_setup="a GPU driver with DirectX 12",
        wheels=Wheels((WINDOWS_X64,), ("3.10", "3.11", "3.12")),
        provider=_DIRECTML,
        modules=("torch_directml", *_MODULES),
        systems=("Windows",),
        dtypes=("float16", "float32"),
    ),
)
