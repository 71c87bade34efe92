"""The special handling that each vendor's execution provider needs."""

import ctypes
import importlib
import platform
import sys
from dataclasses import replace

import onnxruntime as ort

from ...wire.calls import GraphSource
from ...wire.device import Device, InspectionRequest, ProviderChoice
from ...wire.evidence import Evidence
from ...wire.tensors import Array
from .provider import BUILT_IN, ExecutionProvider, MakeOptions
from .vitisai import VitisAI


class DirectML(ExecutionProvider):
    emulates = "gpu_integrated"

    def devices(self) -> list[Device]:
        self.register()
        # DXGI's order does not show an adapter's kind, so select each adapter by its device id.
        adapters = [
            replace(self._describe(0, each), id=each.ep_options["device_id"])
            for each in self._listed()
        ]
        return _allowed_by(self, adapters, "device_id")

    def defaults(self) -> dict[str, str]:
        return {"device_id": self.device.id}

    def cache_buffer(self, session: ort.InferenceSession, zeros: Array) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(zeros, "dml", int(self.device.id))

    def configure(self, options: ort.SessionOptions) -> None:
        options.enable_mem_pattern = False
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL


class Qnn(ExecutionProvider):
    plugin, emulates = "onnxruntime_qnn", "npu"

    def devices(self) -> list[Device]:
        backend = self.options.get("backend_path") or self.options.get("backend_type", "htp")
        if "htp" not in backend.replace("\\", "/").rpartition("/")[2].lower():
            raise LookupError(f"the QNN backend {backend} does not run on the NPU; use htp")
        found = super().devices()
        if self._listed():
            return [device for device in found if device.kind == "npu"]
        # This build lists no devices. On a CPU other than Arm, the HTP backend is an emulator.
        return [Device("npu", emulated=platform.machine().lower() not in ("arm64", "aarch64"))]

    def defaults(self) -> dict[str, str]:
        # QNN accepts only one of the two.
        if self.options.keys() & {"backend_path", "backend_type"}:
            return {}
        if self.name in BUILT_IN:
            return {"backend_type": "htp"}
        return {"backend_path": importlib.import_module("onnxruntime_qnn").get_qnn_htp_path()}

    def portable_defaults(self) -> dict[str, str]:
        return {"backend_type": "htp"} if self.defaults() else {}

    def open(self, graph: GraphSource, make_options: MakeOptions) -> ort.InferenceSession:
        try:
            return super().open(graph, make_options)
        except Exception as error:
            if self.device.emulated and "soc_model" not in self.options and "QNN" in str(error):
                raise RuntimeError(
                    f"{error}. The QNN emulator needs to know which chip to emulate. For a "
                    'Snapdragon X Elite, set provider-options = { soc_model = "60" } for the route '
                    "in the host profile."
                ) from None
            raise


class OpenVino(ExecutionProvider):
    _allows_fallback = False

    def register(self) -> None:
        super().register()
        if sys.platform == "win32":  # On Windows, OpenVINO's libraries are in a separate package.
            from onnxruntime.tools.add_openvino_win_libs import add_openvino_libs_to_path

            add_openvino_libs_to_path()

    def devices(self) -> list[Device]:
        self.register()
        # OpenVINO numbers the integrated GPU first.
        kinds = {"CPU": "cpu", "NPU": "npu", "GPU": "gpu_integrated", "GPU.0": "gpu_integrated"}
        found = [
            Device(kinds.get(name, "npu" if name.startswith("NPU") else "gpu_discrete"), name)
            for name in ort.capi._pybind_state.get_available_openvino_device_ids()
        ]
        # AUTO, HETERO and MULTI are refused, because the profile would not show which device ran.
        return _allowed_by(self, found, "device_type")

    def defaults(self) -> dict[str, str]:
        return {"device_type": self.device.id}

    def open(self, graph: GraphSource, make_options: MakeOptions) -> ort.InferenceSession:
        """Open a session. For an NPU, first check that the graph compiles without CPU fallback.

        When the NPU's compiler fails, OpenVINO silently uses the CPU, and ONNX Runtime still
        reports the nodes as OpenVINO's.
        """

        def without_fallback() -> ort.SessionOptions:
            options = make_options()
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            return options

        if self.device.kind == "npu":
            try:
                return super().open(graph, without_fallback)
            except Exception as error:
                # This error is raised after compilation, so the NPU did accept its part of the
                # graph.
                if "assigned to the default CPU EP" not in str(error):
                    raise
            self._allows_fallback = True
        return super().open(graph, make_options)

    def add_vendor_evidence(self, evidence: Evidence) -> None:
        # A part with dynamic shapes is compiled at its first run, after the check in `open`.
        evidence.allows_late_fallback = self._allows_fallback


class WebGpu(ExecutionProvider):
    plugin, emulates = "onnxruntime_ep_webgpu", "gpu_integrated"

    def devices(self) -> list[Device]:
        found = super().devices()
        return [device for device in found if device.kind != "cpu"]

    def defaults(self) -> dict[str, str]:
        discrete = self.device.kind == "gpu_discrete"
        return {"powerPreference": "high-performance" if discrete else "low-power"}

    def cache_buffer(self, session: ort.InferenceSession, zeros: Array) -> ort.OrtValue:
        return session.create_ortvalue_from_shape_and_type(zeros.shape, zeros.dtype.type, "webgpu")


class Cuda(ExecutionProvider):
    def register(self) -> None:
        super().register()
        if hasattr(ort, "preload_dlls"):  # Finds the CUDA and cuDNN that pip installed.
            ort.preload_dlls()

    def devices(self) -> list[Device]:
        self.register()
        return _allowed_by(self, _cuda_devices(), "device_id")

    def defaults(self) -> dict[str, str]:
        return {"device_id": self.device.id, "use_tf32": "0"}  # TF32 would break float32 parity.

    def cache_buffer(self, session: ort.InferenceSession, zeros: Array) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(zeros, "cuda", int(self.device.id))


_VENDORS: dict[str, type[ExecutionProvider]] = {
    "VitisAIExecutionProvider": VitisAI,
    "DmlExecutionProvider": DirectML,
    "QNNExecutionProvider": Qnn,
    "OpenVINOExecutionProvider": OpenVino,
    "WebGpuExecutionProvider": WebGpu,
    "CUDAExecutionProvider": Cuda,
}


def make_provider(choice: ProviderChoice) -> ExecutionProvider:
    return _VENDORS.get(choice.name, ExecutionProvider)(**vars(choice))


def list_devices(request: InspectionRequest) -> list[Device]:
    return make_provider(request.provider).devices()


def _allowed_by(provider: ProviderChoice, devices: list[Device], option: str) -> list[Device]:
    """Keep only the device that the user's `option` selects, so results name the right device."""
    picked = provider.options.get(option)
    allowed = [device for device in devices if picked in (None, device.id)]
    if devices and not allowed:
        known = ", ".join(device.id for device in devices)
        raise LookupError(f"{provider.name} has no device with {option} {picked}, only {known}")
    return allowed


def _cuda_devices() -> list[Device]:
    """List GPUs through the CUDA driver, because the provider is listed even without a GPU."""
    attribute_integrated = 18
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise LookupError("the NVIDIA driver is not installed") from None
    count, version, handle, integrated = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    driver.cuDriverGetVersion(ctypes.byref(version))
    release = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    # The provider would fail to load, and ONNX Runtime would only warn and use the CPU.
    built_for = str(getattr(ort, "cuda_version", "")).partition(".")[0]
    if built_for.isdigit() and int(built_for) > version.value // 1000:
        raise LookupError(
            f"onnxruntime-gpu {ort.__version__} needs a driver for CUDA {built_for}, but the "
            f"driver supports only {release}; update NVIDIA's driver"
        )
    devices, name = [], ctypes.create_string_buffer(256)
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(handle), index)
        driver.cuDeviceGetName(name, len(name), handle)
        driver.cuDeviceGetAttribute(ctypes.byref(integrated), attribute_integrated, handle)
        kind = "gpu_integrated" if integrated.value else "gpu_discrete"
        devices.append(Device(kind, str(index), name.value.decode(), driver=release))
    return devices
