"""Read which layers keep keys and values, which keep a fixed state, and which keep nothing."""

from enum import Flag, auto

from .config import ConfigSizes


class LayerKind(Flag):
    NO_CACHE = 0
    FULL = auto()
    SLIDING = auto()
    STATE = auto()
    """A recurrent or convolution state, which does not grow with the sequence."""
    INDEXED = auto()
    """The keys of a sparse-attention indexer."""
    COMPRESSED = auto()
    """One entry for each group of tokens, beside a sliding window."""
    UNKNOWN = auto()


_FULL, _SLIDING, _STATE = LayerKind.FULL, LayerKind.SLIDING, LayerKind.STATE
# A compressed layer's state holds the tokens that do not yet fill a group.
_COMPRESSED = _SLIDING | LayerKind.COMPRESSED | _STATE
_NAMES = {
    _FULL: "full_attention attention *",
    _SLIDING: "sliding_attention chunked_attention",
    _STATE: "linear_attention mamba conv recurrent M",
    _FULL | _STATE: "hybrid",
    _SLIDING | _STATE: "hybrid_sliding",
    _FULL | LayerKind.INDEXED: (
        "indexed_attention deepseek_sparse_attention qwen_sparse_attention minimax_m3_sparse"
    ),
    _COMPRESSED: "heavily_compressed_attention",
    _COMPRESSED | LayerKind.INDEXED: "compressed_sparse_attention",
    LayerKind.NO_CACHE: "mlp moe - E",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_SAME_IN_EVERY_LAYER = {
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"), _STATE),
    **dict.fromkeys(("openai-gpt", "xlm"), LayerKind.NO_CACHE),
    "falcon_h1": _FULL | _STATE,
    # Without a list, the compression of each layer is not known.
    "deepseek_v4": _FULL | LayerKind.UNKNOWN,
}


def window_of(sizes: ConfigSizes) -> int | None:
    keys = (
        "sliding_window",
        "attention_chunk_size",
        "sliding_window_size",
        "attention_window_size",
    )
    window = next(filter(None, map(sizes.entries.get, keys)), None)
    is_used = sizes.entries.get("use_sliding_window") is not False
    return window if is_used and type(window) is int and window > 0 else None


def layer_kinds(sizes: ConfigSizes) -> list[LayerKind]:
    """Return each layer's kind. A layer that reads another layer's cache has none of its own."""
    kinds = _declared_kinds(sizes)
    first_shared = len(kinds) - sizes.optional("num_kv_shared_layers")
    sources = sizes.listed("kv_source_layers") or []
    # Cross-attention layers cache only an image.
    cross_attention = sizes.listed("cross_attention_layers") or []
    for number in range(len(kinds)):
        reads_another = number >= first_shared or sources[number : number + 1] not in ([], [number])
        if reads_another or number in cross_attention:
            kinds[number] = LayerKind.NO_CACHE
    return kinds


def _declared_kinds(sizes: ConfigSizes) -> list[LayerKind]:
    entries, layers, numbers = sizes.entries, sizes.layers, range(sizes.layers)
    listed = sizes.listed("layer_types", "layers_block_type", "hybrid_override_pattern")
    if blocks := sizes.listed("block_types"):  # RecurrentGemma repeats a short pattern.
        return [_STATE if blocks[it % len(blocks)] == "recurrent" else _SLIDING for it in numbers]
    if listed and len(listed) >= layers:
        return [_KINDS.get(str(name), _FULL | LayerKind.UNKNOWN) for name in listed[:layers]]
    if sizes.family in _SAME_IN_EVERY_LAYER:
        return [_SAME_IN_EVERY_LAYER[sizes.family]] * layers
    if (attending := sizes.listed("full_attn_idxs", "attn_layer_indices")) is not None:
        return [_FULL if number in attending else _STATE for number in numbers]
    if sizes.family == "bamba":  # By default, no Bamba layer has attention.
        return [_STATE] * layers
    full = (
        _FULL | LayerKind.INDEXED if sizes.optional("index_head_dim", "indexer_head_dim") else _FULL
    )
    if period := sizes.optional("full_attention_interval", "attn_layer_period"):
        offset = entries.get("attn_layer_offset", period - 1)
        return [full if number % period == offset else _STATE for number in numbers]
    if not window_of(sizes):
        return [full] * layers
    period = entries.get("sliding_window_pattern", 2 if "attn_logit_softcapping" in entries else 0)
    if type(period) is int and period > 0:
        return [_SLIDING if (number + 1) % period else full for number in numbers]
    first = sizes.optional("max_window_layers")
    return [_SLIDING if number >= first else full for number in numbers]
