"""A decoder exported to ONNX. Reading one is in exported.py, which has to import onnx."""

from dataclasses import dataclass
from pathlib import Path

from ..worker.wire.calls import DecoderLayout
from .architecture import Architecture
from .files import Folder

GENAI_CONFIG = "genai_config.json"
UNKNOWN_DTYPE = "unknown"
USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class ExportedDecoder:
    graph: Path
    folder: Path
    architecture: Architecture
    layout: DecoderLayout
    """What the worker needs to know of the graph's inputs and outputs."""
    dtype: str
    files: tuple[Path, ...]
    """Those that hold weights."""
    kv_value_bytes: int
    logits_for_every_token: bool
    needs_genai: bool = False
    """Whether a vendor prepared it for a device, so that only onnxruntime-genai can run it."""
    prepared_for: frozenset[tuple[str, str]] = frozenset()
    """The providers to which its config gives a device, each with "cpu", "gpu" or "npu"."""

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def float_type(self) -> str:
        return "float32" if self.kv_value_bytes == 4 else "float16"

    def bytes_as(self, dtype: str) -> int:
        """Return the size of the weights. An export is never converted to another type."""
        return self.stored_bytes


def is_exported(folder: Folder) -> bool:
    has_graph = any(map(folder.has, USUAL_GRAPHS))
    return folder.has(GENAI_CONFIG) or (has_graph and not folder.weight_files())
