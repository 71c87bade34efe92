"""The routes of llama.cpp. A provider's name is how llama.cpp's names for its devices begin."""

from ...machine.hardware import NVIDIA
from ...routes.route import MIB, ProviderSpec, Route

CPU = ProviderSpec("CPU", aliases=("BLAS", "ZenDNN"), is_always_present=True)

_GPUS = {"gpu_discrete": None, "gpu_integrated": None}
_GPU_FEATURES = ("gpu_layers", "kv_dtype")

ROUTES = (
    Route(
        "llamacpp-cuda",
        _GPUS,
        provider=ProviderSpec("CUDA"),
        beyond_setup="NVIDIA's driver",
        systems=("Linux", "Windows"),
        vendor=NVIDIA,
        features=_GPU_FEATURES,
        runtime_reserve=1024 * MIB,
    ),
    Route(
        "llamacpp-metal",
        {"gpu_integrated": None},
        provider=ProviderSpec("MTL"),
        systems=("Darwin",),
        features=_GPU_FEATURES,
        runtime_reserve=512 * MIB,
    ),
    Route(
        "llamacpp-vulkan",
        _GPUS,
        provider=ProviderSpec("Vulkan"),
        beyond_setup="the GPU's Vulkan driver",
        systems=("Linux", "Windows"),
        features=_GPU_FEATURES,
        runtime_reserve=512 * MIB,
    ),
    Route(
        "llamacpp-cpu",
        {"cpu": None},
        provider=CPU,
        features=("kv_dtype",),
        runtime_reserve=44 * MIB,
        # A GPU build would otherwise load the GPU's driver, which takes memory.
        env={"GGML_DISABLE_VULKAN": "1", "CUDA_VISIBLE_DEVICES": "-1"},
    ),
)
