"""The base execution provider, which lists devices and opens a session on a device."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import onnxruntime as ort

from ...wire.calls import GraphSource
from ...wire.device import Device, ProviderChoice
from ...wire.evidence import Evidence
from ...wire.tensors import Array

ort.disable_telemetry_events()

CPU = "CPUExecutionProvider"
# Read the list now, because registering a plugin extends the list.
BUILT_IN = frozenset(ort.get_available_providers())

MakeOptions = Callable[[], ort.SessionOptions]

_NVIDIA, _MICROSOFT = 0x10DE, 0x1414


class ExecutionProvider(ProviderChoice):
    """The CPU provider, and any other provider that needs no special handling."""

    plugin: ClassVar[str | None] = None
    """The package that contains the provider's library, if ONNX Runtime does not include it."""
    emulates: ClassVar[str] = "cpu"
    """The kind of device that the provider emulates when it finds only the CPU."""

    def devices(self) -> list[Device]:
        """Return the provider's devices. Raise LookupError with the reason if there are none."""
        self.register()
        if self.name in BUILT_IN and not self._listed():
            return [Device("cpu")]
        return [self._describe(index, each) for index, each in enumerate(self._listed())]

    def register(self) -> None:
        if self.name in BUILT_IN or self._listed():
            return
        if not (library := self.find_library()):
            raise LookupError(f"onnxruntime {ort.__version__} has no {self.name}")
        ort.register_execution_provider_library(self.name, library)
        if not self._listed():
            raise LookupError(f"{self.name} finds no device")

    def find_library(self) -> str | None:
        if self.plugin and importlib.util.find_spec(self.plugin):
            return str(importlib.import_module(self.plugin).get_library_path())
        return None

    def prepare_genai(self) -> None:
        """Set what onnxruntime-genai needs to find the provider, before it loads a model."""

    def defaults(self) -> dict[str, str]:
        """Return the provider's default options. The user's options override them."""
        return {}

    def portable_defaults(self) -> dict[str, str]:
        """Return the default options without this host's paths, for a bug report."""
        return self.defaults()

    def configure(self, options: ort.SessionOptions) -> None:
        """Set the session options that the provider requires."""

    def open(self, graph: GraphSource, make_options: MakeOptions) -> ort.InferenceSession:
        self.register()
        options, chosen = make_options(), {**self.defaults(), **self.options}
        self.configure(options)
        providers = None
        if self.name in BUILT_IN:
            providers = [(self.name, chosen)]
        else:  # A plugin named in `providers` would silently run on the CPU.
            options.add_provider_for_devices([self._listed()[int(self.device.id)]], chosen)
        session = ort.InferenceSession(
            _model(graph, options), options, providers=providers, enable_fallback=False
        )
        if self.name not in session.get_providers():
            raise LookupError(f"{self.name} did not start, and the session fell back to the CPU")
        return session

    def cache_buffer(self, session: ort.InferenceSession, zeros: Array) -> ort.OrtValue:
        """Allocate a KV cache buffer on the device that runs attention.

        With a buffer on another device, past and present would be two separate copies.
        """
        return ort.OrtValue.ortvalue_from_numpy(zeros)

    def add_vendor_evidence(self, evidence: Evidence) -> None:
        """Add the evidence from the vendor's own tools about the runs so far."""

    def _listed(self) -> list[Any]:
        listed = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
        return [each for each in listed if each.ep_name == self.name]

    def _describe(self, index: int, listed: Any) -> Device:
        hardware, metadata = listed.device, listed.device.metadata
        found = Device("npu", str(index), metadata.get("Description"))
        found = replace(found, provider_version=listed.ep_metadata.get("version"))
        if hardware.type.name == "CPU" or hardware.vendor_id == _MICROSOFT:
            return replace(found, kind=self.emulates, name=None, emulated=self.emulates != "cpu")
        if hardware.type.name == "GPU":
            discrete = metadata.get("Discrete", "1" if hardware.vendor_id == _NVIDIA else "0")
            return replace(found, kind="gpu_discrete" if discrete == "1" else "gpu_integrated")
        return found


def _model(graph: GraphSource, options: ort.SessionOptions) -> str | bytes:
    for name, size in graph.dims.items():  # NPUs do not accept free dimensions.
        options.add_free_dimension_override_by_name(name, size)
    path = Path(graph.path)
    # On Windows, ONNX Runtime crashes on a file name that the system's code page cannot encode.
    if graph.stand_in is None and (path.name.isascii() or sys.platform != "win32"):
        return graph.path
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, graph.data_folder or str(path.parent))
    return Path(graph.stand_in or path).read_bytes()
