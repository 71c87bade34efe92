"""Read a checkpoint's size and format from its config and its weight file headers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..errors import Refusal, Refused
from .architecture import Architecture, read_architecture
from .architecture.config import text_config
from .files import Folder, ModelFiles, unreadable
from .generative import ModelKind, read_kind

VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


@dataclass(frozen=True)
class Checkpoint:
    architecture: Architecture
    kind: ModelKind
    parameters: int
    """The number of unquantised float values. A runtime may convert them to another type."""
    quantisation: str | None
    dtype: str
    """The data type that the config declares, or else the type of most of the parameters."""
    stored_bytes: int
    largest_file_bytes: int
    packed_bytes: int = 0
    """The size of all other tensors, which are loaded without conversion."""
    is_pickled: bool = False

    @property
    def float_type(self) -> str:
        return self.dtype

    def bytes_as(self, dtype: str) -> int:
        return self.parameters * VALUE_BYTES[dtype] + self.packed_bytes


def read_checkpoint(files: ModelFiles) -> Checkpoint:
    if files.has("model_index.json"):
        message = f"{files.name} is a diffusion pipeline, which cannot generate text."
        remedy = 'Use a language model, or export one pipeline component for "edge-harness place".'
        raise Refused(Refusal("weight_format_unsupported", message, remedy))
    if not files.has("config.json") and files.has_gguf():
        raise _no_weights(files)
    config = files.json("config.json")
    sizes = read_architecture(config, f"config.json of {files.name}")
    kind = read_kind(config)
    quantisation, config = _quantisation(files, config), text_config(config)
    declared = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    if not (names := files.weight_files()):
        raise _no_weights(files)
    if not names[0].endswith(".safetensors"):
        # A pickle has no header. If no type is declared, assume 16 bits: the larger count is safer.
        dtype = declared if declared in VALUE_BYTES else "float16"
        lengths = list(map(files.size, names))
        values = sum(lengths) // VALUE_BYTES[dtype]
        return Checkpoint(
            sizes, kind, values, quantisation, dtype, sum(lengths), max(lengths), is_pickled=True
        )

    with ThreadPoolExecutor(1 if isinstance(files, Folder) else 8) as pool:
        shards = list(pool.map(files.bytes_by_type, names))
    if empty := [name for name, shard in zip(names, shards, strict=True) if not shard]:
        raise unreadable(f"{empty[0]} of {files.name} contains no weights.")
    totals = sum(shards, Counter[str]())
    floats = Counter({name: totals[code] // VALUE_BYTES[name] for code, name in _FLOATS.items()})
    others = {code: size for code, size in totals.items() if code not in _FLOATS}
    # Without a quantisation scheme, a runtime converts 8-bit floats like any other float type.
    widened = sum(size for code, size in others.items() if "F8" in code and not quantisation)
    return Checkpoint(
        sizes,
        kind,
        parameters=floats.total() + widened,
        quantisation=quantisation,
        dtype=declared if declared in VALUE_BYTES else floats.most_common(1)[0][0],
        stored_bytes=totals.total(),
        largest_file_bytes=max(shard.total() for shard in shards),
        packed_bytes=sum(others.values()) - widened,
    )


def _quantisation(files: ModelFiles, config: dict[str, Any]) -> str | None:
    """Return the quantisation scheme's common name. `quant_method` may name only the tool."""
    scheme = (
        text_config(config).get("quantization_config")
        or config.get("compression_config")
        or files.optional_json("hf_quant_config.json").get("quantization")
    )
    if not isinstance(scheme, dict):
        return "gptq" if files.has("quantize_config.json") else None
    method = str(scheme.get("quant_method", "quantised")).lower().replace("_", "-")
    groups = scheme.get("config_groups")
    listed = groups.values() if type(groups) is dict else ()
    weights = [it.get("weights") for it in listed if type(it) is dict]
    bits = [it.get("num_bits") for it in weights if type(it) is dict and it.get("type") == "float"]
    words = f"{method} {scheme.get('quant_algo')} {scheme.get('format')}".lower()
    if "mxfp4" in words:
        return "mxfp4"
    if "fp4" in words or 4 in bits:
        return "nvfp4"
    return "fp8" if "fp8" in words or 8 in bits else method


def _no_weights(files: ModelFiles) -> Refused:
    if isinstance(files, Folder) and not files.has_gguf():
        return unreadable(f"{files.name} has no model.safetensors and no shard index.")
    remedy = (
        "Use a safetensors checkpoint. For an ONNX export, download it and pass its folder. "
        "For a GGUF model, pass the file, or the repository and a quantisation as REPO:Q4_K_M."
    )
    message = f"{files.name} has no model.safetensors."
    return Refused(Refusal("weight_format_unsupported", message, remedy))
