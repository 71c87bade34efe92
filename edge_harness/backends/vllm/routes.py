"""vLLM's routes."""

from dataclasses import replace
from pathlib import Path

from ...machine.hardware import NVIDIA
from ...routes.route import (
    CUDA_13_DRIVER,
    ENGINE_FEATURES,
    LINUX_ARM64,
    LINUX_X64,
    MIB,
    Route,
    Wheels,
)
from ..pytorch.routes import CPU, CUDA, FLOATS, NVIDIA_GPUS

_VLLM = "0.32.0"
# The CPU wheels are attached to the release, under platform tags that change between releases.
_VLLM_RELEASE = f"https://github.com/vllm-project/vllm/releases/expanded_assets/v{_VLLM}"
# The x86-64 CPU wheel requires these URLs, and uv accepts a URL only as a direct requirement.
_TRITON_CPU = tuple(
    "triton @ https://github.com/triton-lang/triton-cpu/releases/download/v3.8.0/"
    f"triton-3.8.0+cpu-{tags}-manylinux_2_27_x86_64.manylinux_2_28_x86_64.whl"
    f" ; platform_machine == 'x86_64' and python_version {pythons}"
    for tags, pythons in (("cp311-cp311", "== '3.11'"), ("cp312-abi3", ">= '3.12'"))
)
_LINUX = (LINUX_X64, LINUX_ARM64)
_VLLM_CUDA = Route(
    "vllm-cuda",
    NVIDIA_GPUS,
    (f"vllm=={_VLLM}",),
    beyond_setup=f"NVIDIA's driver {CUDA_13_DRIVER} or later, for CUDA 13; "
    "on a Jetson, also a build of vLLM for its JetPack",
    wheels=Wheels(_LINUX, nvidia_driver=CUDA_13_DRIVER),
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
        requirements=(f"vllm=={_VLLM}+cpu", *_TRITON_CPU),
        wheels=Wheels(_LINUX),
        patch=Path(__file__).with_name("patch_cpu.py"),
        systems=("Linux", "Darwin"),  # On macOS, the user builds vLLM from source.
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
        wheels=None,
        beyond_setup="NVIDIA's driver, and a Windows build of vLLM (none is official)",
        systems=("Windows",),
    ),
)
