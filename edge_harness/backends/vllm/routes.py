"""vLLM's routes."""

from dataclasses import replace

from ...machine.hardware import NVIDIA
from ...routes.route import ENGINE_FEATURES, MIB, Route
from ..pytorch.routes import CPU, CUDA, FLOATS, NVIDIA_GPUS

_VLLM = "0.32.0"
# The CPU wheels are attached to the release, under platform tags that change between releases.
_VLLM_RELEASE = f"https://github.com/vllm-project/vllm/releases/expanded_assets/v{_VLLM}"
_VLLM_CUDA = Route(
    "vllm-cuda",
    NVIDIA_GPUS,
    (f"vllm=={_VLLM}",),
    beyond_setup="NVIDIA's driver; on a Jetson, also a build of vLLM for its JetPack",
    provider=CUDA,
    modules=("vllm", "torch"),
    systems=("Linux",),
    dtypes=FLOATS,
    vendor=NVIDIA,
    quantisations={
        "awq": 7.5,
        "gptq": 6.0,
        "compressed-tensors": 7.5,
        "fp8": 8.0,
        "mxfp4": 8.0,
        "nvfp4": 7.5,  # Below compute capability 10.0, weights are unpacked at each step.
    },
    features=ENGINE_FEATURES,
    uv_options=("--torch-backend=auto",),
    runtime_reserve=5120 * MIB,
    env={
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    },
)

ROUTES = (
    replace(
        _VLLM_CUDA,
        name="vllm-cpu",
        devices={"cpu": None},
        requirements=(f"vllm=={_VLLM}+cpu",),
        systems=("Linux", "Darwin"),
        beyond_setup=None,
        provider=CPU,
        vendor=None,
        quantisations={
            **dict.fromkeys(("awq", "gptq", "compressed-tensors"), "avx512f"),
            "fp8": "amx_bf16",
        },
        features=("compile",),
        uv_options=("--torch-backend=cpu", f"--find-links={_VLLM_RELEASE}"),
        runtime_reserve=1792 * MIB,
        env={**_VLLM_CUDA.env, "VLLM_TARGET_DEVICE": "cpu"},
    ),
    _VLLM_CUDA,
    replace(
        _VLLM_CUDA,
        name="win-cuda",
        requirements=(),
        beyond_setup="NVIDIA's driver, and a Windows build of vLLM (none is official)",
        systems=("Windows",),
    ),
)
