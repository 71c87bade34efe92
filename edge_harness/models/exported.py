"""Read a decoder that onnxruntime-genai's builder or Optimum exported to ONNX."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import onnx

from ..errors import Refusal, Refused
from ..worker.wire.calls import DecoderLayout
from .architecture import Architecture, read_architecture
from .decoder import GENAI_CONFIG, UNKNOWN_DTYPE, USUAL_GRAPHS, ExportedDecoder
from .files import Folder, unreadable
from .graphs.onnx_file import data_files, declared_shape, type_name, weight_format
from .graphs.outline import read_outline
from .vendor_folder import DecoderConfig

_ROPE_TEST = re.compile(r"/model/(rope_caches_subgraph|rotemb_caches_subgraph|pos_ids_reformat)/Gr")


def read_exported(folder: Folder) -> ExportedDecoder:
    if folder.has(GENAI_CONFIG):
        names, architecture, shares_cache = _read_genai_config(folder)
        if names.is_vendor_prepared:
            return _read_vendor_folder(folder, names, architecture)
    else:
        names = DecoderConfig(next(filter(folder.has, USUAL_GRAPHS)))
        architecture = read_architecture(
            folder.json("config.json"), f"{folder.name}/config.json", is_export=True
        )
        shares_cache = False
    path = folder.path(names.filename)
    model = read_outline(path)
    layout = replace(_layout(names, architecture, shares_cache), rope_switch=_rope_switch(model))
    values = _check_interface(path, model, layout)
    cache_type = type_name(values[next(iter(layout.cache))].type.tensor_type.elem_type)
    return ExportedDecoder(
        graph=path,
        folder=folder.folder,
        architecture=replace(architecture, tied_embeddings=_rearranges_weights(model)),
        layout=layout,
        dtype=weight_format(model),
        files=(path, *data_files(path, model)),
        kv_value_bytes=4 if cache_type == "float32" else 2,
        logits_for_every_token=declared_shape(values[layout.logits])[1:2] != [1],
    )


def _read_vendor_folder(
    folder: Folder, decoder: DecoderConfig, sizes: Architecture
) -> ExportedDecoder:
    """Read a vendor-prepared folder. Its graphs use custom operators, so few details are known."""
    stages = [stage.filename for stage in decoder.stages]
    graphs = [folder.path(name) for name in stages or [decoder.filename]]
    ops = {node.op_type: model for model in map(read_outline, graphs) for node in model.graph.node}
    limit = min(sizes.context_limit, decoder.token_limit(folder) or sizes.context_limit)
    return ExportedDecoder(
        graph=graphs[0],
        folder=folder.folder,
        architecture=replace(sizes, context_limit=limit),
        layout=DecoderLayout(True, sizes.kv_heads, sizes.head_dim),
        dtype=weight_format(ops["MatMulNBits"]) if "MatMulNBits" in ops else UNKNOWN_DTYPE,
        files=tuple(sorted(it for it in folder.folder.rglob("*") if it.is_file())),
        kv_value_bytes=4,
        logits_for_every_token=True,
        needs_genai=True,
        prepared_for=frozenset(decoder.devices()),
        is_precompiled="EPContext" in ops,
    )


def _rope_switch(model: onnx.ModelProto) -> int | None:
    """Return the length that the builder's graph compares with to choose LongRoPE's factors."""
    # genai_config.json does not have this length. The builder names each constant by its value.
    tests = (node for node in model.graph.node if _ROPE_TEST.match(node.name))
    values = (name.rpartition("/")[2] for node in tests for name in node.input[1:])
    return next((int(value) for value in values if value.isdecimal()), None)


def _rearranges_weights(model: onnx.ModelProto) -> bool:
    """Return whether a weight is transposed or reshaped, as exports do for tied embeddings."""
    weights = {tensor.name for tensor in model.graph.initializer}
    nodes = (node for node in model.graph.node if node.op_type in ("Transpose", "Reshape"))
    return any(weights.intersection(node.input[:1]) for node in nodes)


def _read_genai_config(folder: Folder) -> tuple[DecoderConfig, Architecture, bool]:
    config, source = folder.json(GENAI_CONFIG), str(folder.path(GENAI_CONFIG))
    try:
        decoder = config["model"]["decoder"]
        names = msgspec.convert(decoder, DecoderConfig)
        shares_cache = bool(config.get("search", {}).get("past_present_share_buffer"))
    except (KeyError, TypeError, AttributeError, UnicodeError, msgspec.ValidationError) as error:
        raise unreadable(f"{source} does not describe a decoder ({error}).") from None
    sizes = read_architecture({**config["model"], **decoder}, source, is_export=True)
    return names, sizes, shares_cache


def _layout(names: DecoderConfig, sizes: Architecture, shares_cache: bool) -> DecoderLayout:
    cache = {}
    for layer in map(str, range(sizes.layers)):
        for part in ("key", "value"):
            past = names.inputs.get(f"past_{part}_names", f"past_key_values.%d.{part}")
            present = names.outputs.get(f"present_{part}_names", f"present.%d.{part}")
            cache[str(past).replace("%d", layer)] = str(present).replace("%d", layer)
    inputs = ("input_ids", "attention_mask", "position_ids")
    named: dict[str, Any] = {name: str(names.inputs.get(name, name)) for name in inputs}
    named["logits"] = str(names.outputs.get("logits", "logits"))
    return DecoderLayout(shares_cache, sizes.kv_heads, sizes.head_dim, cache, **named)


def _check_interface(
    path: Path, model: onnx.ModelProto, layout: DecoderLayout
) -> dict[str, onnx.ValueInfoProto]:
    """Return the graph's inputs and outputs by name. Raise Refused if decoding cannot use them."""
    values = {value.name: value for value in (*model.graph.input, *model.graph.output)}
    needed = [layout.input_ids, layout.logits, *layout.cache, *layout.cache.values()]
    known = {*needed, layout.attention_mask, layout.position_ids}
    known.update(tensor.name for tensor in model.graph.initializer)
    problems = [f"it lacks {name}" for name in needed if name not in values]
    problems += [f"it needs {it.name}" for it in model.graph.input if it.name not in known]
    if problems:
        message = f"{path} is not a decoder that takes token ids and a KV cache: {problems[0]}."
        remedy = "Pass the model's checkpoint as --model. If it cannot be exported, use torch-cpu."
        raise Refused(Refusal("no_exported_graph", message, remedy))
    return values
