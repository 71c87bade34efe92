"""Write a checkpoint with the source's architecture and a quantised model's own weights."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...worker.stored_tensors import StoredTensor, list_tensors
from ..checkpoint import Checkpoint
from ..decoder import ExportedDecoder
from ..gguf.weights import GgufWeights
from ..model import Model
from .tensors import EMBEDDING, HEAD, CannotMap, DequantisedTensor, TensorError, TensorMap

WEIGHTS_FILE = "model.safetensors"

_VALUES_AT_ONCE = 1 << 20
# The names in GGUF and in ONNX.
_FIRST_NORM = re.compile(r"\.(attn_norm|input_layernorm)\.weight")
_AFTER_FIRST_NORM = re.compile(r"\.(attn_(q|k|v|qkv)|(q|k|v|qkv)_proj\.MatMul)\.weight")


@dataclass
class TensorCheck:
    """The comparison of each dequantised tensor with the source's."""

    formats: dict[str, int] = field(default_factory=dict)
    """The number of compared tensors in each format."""
    worst_tensor_steps: float | None = None
    worst_block_steps: float | None = None
    damaged: list[str] = field(default_factory=list)
    not_checked: str | None = None


def write_dequantised(
    model: Model, source: Model, source_folder: Path, folder: Path
) -> tuple[TensorCheck, dict[str, int]]:
    """Write the checkpoint into `folder`, a few rows at a time, or raise CannotMap.

    Return the comparison, and the block size of each of the checkpoint's quantised modules.
    """
    originals = {
        name: tensor for name, tensor in list_tensors(source_folder).items() if "rotary" not in name
    }
    try:
        parts = _match(_tensor_map(model, source, originals), originals)
        is_tied = HEAD not in originals and parts[HEAD][0].name == parts[EMBEDDING][0].name
        written = {name: each for name, each in parts.items() if not (is_tied and name == HEAD)}
        with (folder / WEIGHTS_FILE).open("wb") as file, np.errstate(all="ignore"):
            errors = list(_write_tensors(file, written, {HEAD: originals[EMBEDDING]} | originals))
    except (ValueError, LookupError) as error:
        raise CannotMap(f"the tensors are not laid out as expected ({error})") from None
    config = source.files.json("config.json") | {"tie_word_embeddings": is_tied}
    (folder / "config.json").write_text(json.dumps(config))
    blocks = {name.rpartition(".")[0]: each[0].format.block for name, each in parts.items()}
    return _summarise(errors), {module: block for module, block in blocks.items() if block}


def _tensor_map(model: Model, source: Model, originals: dict[str, StoredTensor]) -> TensorMap:
    # Each import is slow, and only one format needs it.
    if isinstance(model.weights, GgufWeights):
        from .from_gguf import GgufTensors

        return GgufTensors(model.files, model.weights)
    assert isinstance(model.weights, ExportedDecoder) and isinstance(source.weights, Checkpoint)  # noqa: PT018
    from .from_onnx import OnnxTensors

    return OnnxTensors(model.weights, source.weights.kind.family, originals)


def _match(
    tensors: TensorMap, originals: dict[str, StoredTensor]
) -> dict[str, list[DequantisedTensor]]:
    """Return the parts of each of the source's tensors, and of its head even if that is tied."""
    parts = {name: tensors.find(name) for name in (*originals, HEAD)}
    parts[HEAD] = parts[HEAD] or parts[EMBEDDING]
    for name, found in parts.items():
        rows, *rest = originals.get(name, originals[EMBEDDING]).shape
        if sum(it.shape[0] for it in found) != rows or any([*it.shape[1:]] != rest for it in found):
            raise CannotMap(f"no tensor matches the source's {name}")
    if extra := tensors.weight_names() - {it.name for found in parts.values() for it in found}:
        raise CannotMap(f"the source has no tensor that matches {min(extra)}")
    return parts


def _write_tensors(
    file: BinaryIO, parts: dict[str, list[DequantisedTensor]], originals: dict[str, StoredTensor]
) -> Iterator[TensorError]:
    """Write a safetensors file, and yield each part's difference from the source."""
    header, end = {}, 0
    # float16 halves the file, and its rounding is far below any quantisation's.
    bits = {name: 16 if each[0].format.block else 32 for name, each in parts.items()}
    for name in parts:
        shape = originals[name].shape
        start, end = end, end + math.prod(shape) * bits[name] // 8
        header[name] = {"dtype": f"F{bits[name]}", "shape": shape, "data_offsets": (start, end)}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for name, found in parts.items():
        first_row = 0
        for part in found:
            error, step = TensorError(part), max(1, _VALUES_AT_ONCE // math.prod(part.shape[1:]))
            for start in range(0, part.shape[0], step):
                stop = min(start + step, part.shape[0])
                values = part.read(slice(start, stop))
                error.add(values, originals[name].read(slice(first_row + start, first_row + stop)))
                file.write(values.astype(f"<f{bits[name] // 8}").tobytes())
            first_row += part.shape[0]
            yield error


def _is_rescaled(errors: list[TensorError]) -> bool:
    """Return whether most layers' first norms differ, and the matrices after them differ too."""

    def most_differ(pattern: re.Pattern[str]) -> bool:
        found = [bool(each.excess()) for each in errors if pattern.search(each.tensor.name)]
        return 2 * sum(found) > len(found)

    is_finite = all(math.isfinite(each.steps) for each in errors)
    return is_finite and most_differ(_FIRST_NORM) and most_differ(_AFTER_FIRST_NORM)


def _summarise(errors: list[TensorError]) -> TensorCheck:
    if _is_rescaled(errors):
        return TensorCheck(
            not_checked="most layers' norms and matrices differ from the source's. Either the "
            "quantiser rescaled them, as AWQ does, or --reference is another version of the model"
        )
    return TensorCheck(
        formats=dict(Counter(each.tensor.format.name for each in errors)),
        worst_tensor_steps=max(each.steps for each in errors),
        worst_block_steps=max(each.worst_block_steps for each in errors),
        damaged=list(filter(None, (each.excess() for each in errors))),
    )
