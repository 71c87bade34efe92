"""Read a GGUF model's headers, from disk or from the hub. No weights are downloaded."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from ...config.dtypes import dtype_name
from ...errors import Refusal, Refused
from ..checkpoint import VALUE_BYTES
from ..files import Folder, ModelFiles, unreadable
from ..generative import NOT_A_TEXT_MODEL
from .header import BadHeader, GgufHeader, GgufTensor, parse_header
from .names import choose_files, on_the_hub, parts_of
from .sizes import read_sizes
from .weights import GgufWeights

_ENCODER_TENSORS = ("enc.", "cls.", "token_types.")


def open_gguf(name: str) -> ModelFiles:
    """Return the model's files. Their `weight_files` are the parts of the GGUF, in order."""
    if reference := on_the_hub(name):
        from ..hub import open_hub_files  # A slow import, which local models do not need.

        return open_hub_files(reference[0], name, partial(choose_files, *reference))
    path = Path(os.path.expanduser(name)).absolute()
    if not os.path.isfile(path):
        remedy = "Give the path of a GGUF file, or a hub repository as REPO:QUANT."
        raise unreadable(f"{name} is not a file.", remedy)
    return Folder(path.parent).select(str(path), parts_of(path.name))


def read_gguf(files: ModelFiles) -> GgufWeights:
    """Describe the model. Raise Refused if a part is missing or damaged, or it is no decoder."""
    headers = [_read_header(files, part) for part in files.weight_files()]
    metadata = headers[0].metadata
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    family = metadata.get("general.architecture")
    try:
        if (parts := metadata.get("split.count") or 1) != len(headers):
            raise BadHeader(f"is one of {parts!r:.9} parts, and its name does not number them so")
        if not (isinstance(family, str) and family.isprintable() and len(family) < 64):
            raise BadHeader("names no architecture in its header")
        _require_decoder(files.name, family, metadata, tensors)
        sizes, attention_layers = read_sizes(family, metadata, tensors)
    except BadHeader as error:
        raise unreadable(f"{files.name} {error}.") from None
    dtype = _quantisation(metadata, tensors.values())
    return GgufWeights(family, sizes, dtype, metadata, tensors, attention_layers)


def _read_header(files: ModelFiles, part: str) -> GgufHeader:
    is_split = len(files.weight_files()) > 1
    name = f"The part {part} of {files.name}" if is_split else files.name
    if not files.has(part):
        raise unreadable(f"{name} is missing.", "Put all parts of the model in one folder.")
    try:
        with closing(files.stream(part)) as chunks:
            return parse_header(chunks, part, files.size(part))
    except BadHeader as error:
        raise unreadable(f"{name} {error}.") from None


def _require_decoder(
    name: str, family: str, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]
) -> None:
    if (kind := metadata.get("general.type", "model")) != "model":
        what = f"is of the type {kind!r:.20}, not a whole model"
    elif not tensors:
        what = "has no weights"
    elif "tokenizer.ggml.model" not in metadata:
        what = "has no tokenizer"
    elif metadata.get(f"{family}.attention.causal") is False or any(
        it.startswith(_ENCODER_TENSORS) for it in tensors
    ):
        what = "is an encoder"
    else:
        return
    message = f"{name} ({family}) {what}. It does not generate text."
    raise Refused(Refusal(NOT_A_TEXT_MODEL, message, "Give a decoder-only language model."))


def _quantisation(metadata: Mapping[str, Any], tensors: Iterable[GgufTensor]) -> str:
    """Return the recipe that the header names, or else the type of most of the weights."""
    values: Counter[str] = Counter()
    for tensor in tensors:
        values[dtype_name(tensor.type)] += tensor.values
    commonest = values.most_common(1)[0][0]
    with suppress(ValueError):
        declared = gguf.LlamaFileType(metadata.get("general.file_type", -1))
        recipe = dtype_name(declared.name.partition("_")[2])
        if recipe and recipe not in VALUE_BYTES and values.keys() - VALUE_BYTES.keys():
            return recipe
    return commonest
