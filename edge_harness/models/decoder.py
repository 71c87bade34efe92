"""A decoder exported to ONNX. The reader is in exported.py, because it must import onnx."""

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
    """The graph's inputs and outputs, as the worker needs them."""
    dtype: str
    files: tuple[Path, ...]
    """The files that contain weights."""
    kv_value_bytes: int
    logits_for_every_token: bool
    needs_genai: bool = False
    """Whether a vendor prepared the model for a device, so only onnxruntime-genai can run it."""
    prepared_for: frozenset[tuple[str, str]] = frozenset()
    """The (provider, device) pairs that the config names. A device is "cpu", "gpu" or "npu"."""
    is_precompiled: bool = False
    """Whether a graph holds a provider's own compiled format, in an EPContext node."""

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
