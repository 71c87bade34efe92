"""ONNX Runtime's routes: one for each execution provider."""

from dataclasses import dataclass, field
from functools import partial

from ...machine.hardware import AMD, INTEL, NVIDIA, QUALCOMM
from ...routes.resolve import ResolvedRoute
from ...routes.route import (
    CUDA_13_DRIVER,
    LINUX_ARM64,
    LINUX_X64,
    MIB,
    WINDOWS_X64,
    ProviderSpec,
    Route,
    Wheels,
)


@dataclass(frozen=True)
class OrtRoute(Route):
    modules: tuple[str, ...] = ("onnxruntime", "numpy")
    dtypes: tuple[str, ...] = ("float32", "int4")
    wheels: Wheels | None = field(default_factory=Wheels)
    export_target: str | None = None
    """The exporter's name for the provider.

    None if the provider cannot run an exported decoder.
    """


_provider = partial(ProviderSpec, lister="ort.vendors:list_devices")
CPU_PROVIDER = _provider("CPUExecutionProvider", is_always_present=True)
_ONNXRUNTIME = "onnxruntime==1.32.0"
_RYZEN_AI_PROVIDERS = ("RyzenAIExecutionProvider", "RyzenAILightExecutionProvider")
_GENAI = "onnxruntime-genai==0.18.0"
_RYZEN_AI_PYTHONS = (
    # On Windows, AMD's installer adds a conda environment. On Linux, it builds a virtual one.
    *(
        (root, "*/envs/ryzen-ai*/python.exe")
        for root in ("USERPROFILE", "LOCALAPPDATA", "ProgramData")
    ),
    ("RYZEN_AI_INSTALLATION_PATH", "bin/python"),
)

ROUTES = (
    OrtRoute(
        "ort-cpu",
        {"cpu": None},
        (_ONNXRUNTIME, _GENAI),
        provider=CPU_PROVIDER,
        export_target="cpu",
        runtime_reserve=100 * MIB,
    ),
    OrtRoute(
        "ort-vitisai",
        {"npu": "a16w8-matmul"},
        (_ONNXRUNTIME, _GENAI, "windowsml==2.5.96; sys_platform == 'win32'"),
        beyond_setup="AMD's NPU driver, and the VitisAI provider (from Ryzen AI Software, from "
        "the Windows ML catalogue, or in a folder given as --provider-dir)",
        provider=_provider(
            "VitisAIExecutionProvider",
            aliases=("vitisai", "RyzenAI", *_RYZEN_AI_PROVIDERS),
            needs_confirmation=True,
            float32_runs_as="bf16",
            float_compiler_option="config_file",
            opsets=range(17, 1000),
        ),
        systems=("Windows", "Linux"),
        vendor=AMD,
        wheels=Wheels((LINUX_X64, WINDOWS_X64)),
        hidden_in_wsl=True,
        vendor_pythons=_RYZEN_AI_PYTHONS,
    ),
    OrtRoute(
        "ort-dml",
        {"gpu_integrated": "fp16", "gpu_discrete": "fp16"},
        ("onnxruntime-directml==1.24.4",),
        beyond_setup="a GPU driver with DirectX 12",
        provider=_provider("DmlExecutionProvider", opsets=range(7, 21)),
        systems=("Windows",),
        export_target="dml",
        wheels=Wheels((WINDOWS_X64,)),
        chunks_prefill=False,  # DirectML's attention ignores the KV cache in a multi-token step.
        dtypes=("float16", "int4"),
    ),
    OrtRoute(
        "ort-qnn",
        {"npu": "a16w8"},
        (_ONNXRUNTIME, _GENAI, "onnxruntime-qnn==2.7.0"),
        beyond_setup="a Snapdragon's NPU driver and an Arm64 Python; other hosts emulate the NPU",
        provider=_provider("QNNExecutionProvider", aliases=("QNN",), float32_runs_as="fp16"),
        systems=("Windows", "Linux"),
        vendor=QUALCOMM,
        hidden_in_wsl=True,
    ),
    OrtRoute(
        "ort-openvino",
        {"npu": "a16w8", "gpu_integrated": "fp16", "gpu_discrete": "fp16", "cpu": "fp32"},
        ("onnxruntime-openvino==1.24.1", "openvino==2025.4.1; sys_platform == 'win32'"),
        # genai depends on onnxruntime, whose files would overwrite those of onnxruntime-openvino.
        requirements_without_deps=("onnxruntime-genai==0.12.2",),
        beyond_setup="Intel's GPU or NPU driver, for any device but the CPU",
        provider=_provider("OpenVINOExecutionProvider", float32_runs_as="fp16"),
        systems=("Windows", "Linux"),
        vendor=INTEL,
        wheels=Wheels((LINUX_X64, WINDOWS_X64), ("3.11", "3.12", "3.13")),
        export_target="cpu",
        dtypes=("float32",),
    ),
    OrtRoute(
        "ort-webgpu",
        {"gpu_discrete": "fp32", "gpu_integrated": "fp32"},  # Not every GPU has 16-bit shaders.
        (_ONNXRUNTIME, "onnxruntime-ep-webgpu==0.4.0"),
        beyond_setup="a GPU driver with Vulkan, Direct3D 12 or Metal",
        provider=_provider("WebGpuExecutionProvider"),
        export_target="webgpu",
        dtypes=("float32", "float16", "int4"),
        emulator_env={"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"},
    ),
    OrtRoute(
        "ort-cuda",
        {"gpu_discrete": "fp16", "gpu_integrated": "fp16"},
        ("onnxruntime-gpu[cuda,cudnn]==1.32.0",),
        beyond_setup="NVIDIA's driver; on a Jetson, also JetPack's build of onnxruntime-gpu",
        provider=_provider("CUDAExecutionProvider"),
        systems=("Windows", "Linux"),
        vendor=NVIDIA,
        wheels=Wheels((LINUX_X64, LINUX_ARM64, WINDOWS_X64), nvidia_driver=CUDA_13_DRIVER),
        export_target="cuda",
        dtypes=("float16", "float32", "int4"),
    ),
)


def export_target(route: ResolvedRoute) -> str | None:
    """Return the exporter's name for the route's provider, or None if it cannot run an export.

    No NPU supports the dynamic shapes of an exported decoder.
    """
    assert isinstance(route.spec, OrtRoute)
    return None if route.device.kind == "npu" else route.spec.export_target
