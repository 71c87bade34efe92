"""AMD's VitisAI provider.

VitisAI can accept a node and still run the node on the CPU, so placement needs VitisAI's own
report.
"""

import hashlib
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ...wire.calls import GraphSource
from ...wire.device import Device
from ...wire.evidence import Evidence
from . import xrt
from .provider import BUILT_IN, ExecutionProvider, MakeOptions

_LIBRARIES = ("onnxruntime_vitisai_ep.dll", "libonnxruntime_vitisai_ep.so")
_PACKAGES = ("WindowsWorkload.EP.AMD.VitisAI.Framework*", "*.WinML.AMD.NPU.EP*")
_REPORT = "vitisai_ep_report.json"
_INSTALLATION = "RYZEN_AI_INSTALLATION_PATH"
_GENAI_LIBRARIES = ("onnxruntime_providers_ryzenai.dll", "libonnxruntime_providers_ryzenai.so")
_FIRST_GENERATION = ("NPU Phoenix", "RyzenAI-npu1")  # Hawk Point has the same NPU as Phoenix.


class VitisAI(ExecutionProvider):
    emulates = "npu"
    _compiled: Path | None = None
    _writes_report = True

    def find_library(self) -> str | None:
        folders = [Path(self.folder)] if self.folder else _installed_folders()
        candidates = (folder / name for folder in folders for name in _LIBRARIES)
        library = next(filter(Path.is_file, candidates), None)
        if library is None and self.folder:
            raise LookupError(f"--provider-dir {self.folder} has no {_LIBRARIES[0]}")
        # The library loads other DLLs from its folder by file name alone.
        if library and sys.platform == "win32":
            self._search_path = os.add_dll_directory(str(library.parent))
            os.environ["PATH"] = f"{library.parent};{os.environ.get('PATH', '')}"
        return str(library) if library else None

    def prepare_genai(self) -> None:
        """Set RYZENAI_EP_PATH. Without it, genai on Linux looks only in the working directory."""
        roots = filter(None, [sys.prefix, os.environ.get(_INSTALLATION)])
        folders = [self.folder, *(f"{root}/deployment/lib" for root in roots)]
        candidates = (Path(it, name) for it in filter(None, folders) for name in _GENAI_LIBRARIES)
        if library := next(filter(Path.is_file, candidates), None):
            os.environ.setdefault("RYZENAI_EP_PATH", str(library))

    def devices(self) -> list[Device]:
        if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 25) and self.name not in BUILT_IN:
            raise LookupError(f"onnxruntime {ort.__version__} is too old; {self.name} needs 1.25")
        found, driver = super().devices(), xrt.driver_version()
        if not self._listed():  # Ryzen AI Software's own build lists the provider on any machine.
            name = xrt.device_name()
            found = [Device("npu", name=name)] if name else []
        real = [device for device in found if device.kind == "npu" and not device.emulated]
        return [replace(device, driver=driver) for device in real]

    def defaults(self) -> dict[str, str]:
        assert self._compiled
        return {
            "cache_dir": str(self._compiled.parent),
            "cache_key": self._compiled.name,
            **({"enable_cache_file_io_in_mem": "0"} if self._writes_report else {}),
            **self._first_generation_options(),
        }

    def portable_defaults(self) -> dict[str, str]:
        return self._first_generation_options()

    def open(self, graph: GraphSource, make_options: MakeOptions) -> ort.InferenceSession:
        # One cache_key for two graphs would load the wrong compiled code and the wrong report.
        for name in ("cache_dir", "cache_key"):
            self.options.pop(name, None)
        os.environ["XLNX_ONNX_EP_REPORT_FILE"] = _REPORT
        # The option that writes the report can move a graph off the NPU. If so, retry without it.
        for self._writes_report in (True, False):
            self._compiled = self._cache_folder(graph)
            session = super().open(graph, make_options)
            if self._took_a_node(session):
                break
            # Do not cache the failed compilation.
            shutil.rmtree(self._compiled, ignore_errors=True)
        return session

    def add_vendor_evidence(self, evidence: Evidence) -> None:
        evidence.report, evidence.submissions = self._report(), xrt.submissions(os.getpid())

    def _first_generation_options(self) -> dict[str, str]:
        """Return the options that Phoenix and Hawk Point need. Newer NPUs must not get them."""
        if self.device.name not in _FIRST_GENERATION:
            return {}
        root = os.environ.get(_INSTALLATION, "")
        xclbin = Path(root, "voe-4.0-win_amd64", "xclbins", "phoenix", "4x4.xclbin")
        if "xclbin" not in self.options and not xclbin.is_file():
            raise LookupError(
                f"{self.device.name} needs {xclbin}, which is missing. Set {_INSTALLATION} to the "
                "folder of Ryzen AI Software, or set xclbin in the route's provider-options."
            )
        return {"target": "X1", "xclbin": str(xclbin)}

    def _cache_folder(self, graph: GraphSource) -> Path:
        """Return the folder for compiled code, keyed on the provider and driver versions."""
        root = Path(self.cache or tempfile.gettempdir())
        versions = [ort.__version__, self.device.provider_version, self.device.driver]
        config_file = self.options.get("config_file")
        options = self.options, self._writes_report, config_file and Path(config_file).read_text()
        key = json.dumps([versions, graph.dims, options], sort_keys=True)
        folder = root / hashlib.sha256(key.encode()).hexdigest()[:16]
        if not (self.cache and self.device.driver):
            shutil.rmtree(folder, ignore_errors=True)
        root.mkdir(parents=True, exist_ok=True)
        return folder

    def _report(self) -> Any:
        try:
            return self._compiled and json.loads((self._compiled / _REPORT).read_bytes())
        except (OSError, ValueError):
            return None

    def _took_a_node(self, session: ort.InferenceSession) -> bool:
        try:
            subgraphs = session.get_provider_graph_assignment_info()
        except Exception:  # The runtime is too old, or the session records no assignment.
            return True
        return any(subgraph.ep_name == self.name for subgraph in subgraphs)


def _installed_folders() -> Iterator[Path]:
    if importlib.util.find_spec("windowsml"):
        from windowsml import EpCatalog

        with EpCatalog() as catalogue:
            for entry in catalogue.find_all_providers():
                # ensure_ready would download a missing provider. Leave that decision to the user.
                is_vitisai = entry.name == "VitisAIExecutionProvider"
                if is_vitisai and entry.ready_state.name != "NotPresent":
                    entry.ensure_ready()
                    yield Path(entry.library_path).parent
    # The catalogue can be empty although the package is installed. The WindowsApps folder cannot be
    # listed, so ask PowerShell.
    for package in _PACKAGES if shutil.which("powershell") else ():
        found = f"Get-AppxPackage -Name '{package}' | Sort-Object {{[version]$_.Version}}"
        output = xrt.output_of("powershell", "-NoProfile", "-Command", f"({found}).InstallLocation")
        for location in reversed(output.splitlines()):
            yield Path(location.strip(), "ExecutionProvider")
