"""Compute what each layer of a decoder keeps from one step to the next."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .config import ConfigSizes
from .families import MEASURED_FAMILIES
from .layer_kinds import LayerKind, layer_kinds, window_of

_MAX_PASSES = 100
# These families cache each layer's input instead of its keys and values.
_CACHES_HIDDEN_STATES = ("reformer", "xlnet")


@dataclass(frozen=True)
class Attention:
    """An attention layer's use of the KV cache."""

    values: int
    """The number of cached values per token. With latent attention, the latent vector's size."""
    expanded_values: int
    """The number of key and value elements per token that a step computes with."""
    window: int | None = None


@dataclass(frozen=True)
class CacheShape:
    attention: tuple[Attention, ...]
    linear_layers: int
    """The number of layers with a fixed state."""
    is_known: bool = True


def read_cache(sizes: ConfigSizes, is_export: bool) -> CacheShape:
    """Return the cache sizes: exact for a measured family or an export, else an upper bound."""
    kinds = layer_kinds(sizes)
    passes = [*range(len(kinds)), *_repeated_layers(sizes)]
    is_measured = sizes.family in MEASURED_FAMILIES and not any(
        LayerKind.UNKNOWN in it for it in kinds
    )
    if not (is_measured or is_export):
        return _upper_bound(sizes, kinds, passes)
    attention = (it for number in passes for it in _layer_cache(sizes, number, kinds[number]))
    return CacheShape(tuple(attention), sum(LayerKind.STATE in kinds[it] for it in passes))


def _upper_bound(sizes: ConfigSizes, kinds: list[LayerKind], passes: list[int]) -> CacheShape:
    """Return the largest likely cache sizes, as if every layer had a state and full attention.

    A layer gets keys and values for every query head, or twice what the config describes if that
    is more. The factor covers caches that the config does not show, such as an indexer's.
    """
    described = [
        _keys_and_values(_layer_sizes(sizes, number, kind)) for number, kind in enumerate(kinds)
    ]
    values = 2 * max(sizes.heads * sizes.head_dim, *(it.values for it in described))
    expanded = max(values, *(it.expanded_values for it in described))
    return CacheShape((Attention(values, expanded),) * len(passes), len(passes), is_known=False)


def _repeated_layers(sizes: ConfigSizes) -> list[int]:
    """Return the layers that run again for the same token, each time with another cache."""
    start = sizes.optional("loop_layer_index_start", "n_input_layers")
    end = sizes.optional("loop_layer_index_end") or start + sizes.optional("n_recurrent_layers")
    loops = sizes.size("loop_num_passes", "n_recurrent_loops", default=1, below=_MAX_PASSES)
    if sizes.entries.get("recurrent_kv_cache_mode") == "last_loop":
        return []
    return list(range(sizes.layers)[start:end]) * (loops - 1)


def _layer_sizes(sizes: ConfigSizes, number: int, kind: LayerKind) -> ConfigSizes:
    """Return the config of one layer, whose heads can differ from those of other layers."""
    entries = sizes.entries
    if isinstance(own := entries.get("per_layer_config"), dict):
        named = (it for key, it in own.items() if (key.lstrip("0") or "0") == str(number))
        return sizes.changed(next(named, None))
    if LayerKind.SLIDING in kind:
        if sizes.family == "mimo_v2_flash":
            sizes = sizes.changed({"num_key_value_heads": 2 * sizes.kv_heads})
        swa = {key[4:]: it for key, it in entries.items() if key.startswith("swa_") and it}
        return sizes.changed(swa)
    full = {"head_dim": sizes.size("global_head_dim", default=sizes.head_dim)}
    if entries.get("attention_k_eq_v", True):
        full["num_key_value_heads"] = sizes.size(
            "num_global_key_value_heads", default=sizes.kv_heads
        )
    return sizes.changed(full)


def _layer_cache(model: ConfigSizes, number: int, kind: LayerKind) -> Iterator[Attention]:
    if not kind & (LayerKind.FULL | LayerKind.SLIDING):
        return
    sizes = _layer_sizes(model, number, kind)
    own = _keys_and_values(sizes, window_of(sizes) if LayerKind.SLIDING in kind else None)
    index = 0
    is_shared = (sizes.listed("indexer_types") or [])[number : number + 1] == ["shared"]
    if LayerKind.INDEXED in kind and not is_shared:
        index = sizes.optional("index_head_dim", "indexer_head_dim")
    if LayerKind.COMPRESSED in kind:
        name = "compressed_sparse" if LayerKind.INDEXED in kind else "heavily_compressed"
        rates = sizes.changed(sizes.entries.get("compress_rates"))
        values = math.ceil((sizes.head_dim + index) / rates.size(f"{name}_attention", default=1))
        yield from (own, Attention(values, values))
    else:
        index = math.ceil(index / sizes.size("indexer_compress_ratio", default=1))
        yield Attention(own.values + index, own.expanded_values, own.window)


def _keys_and_values(sizes: ConfigSizes, window: int | None = None) -> Attention:
    head_dim = sizes.head_dim
    value_dim = sizes.size("v_head_dim", default=head_dim)
    if rank := sizes.optional("kv_lora_rank"):
        rotary = sizes.optional("qk_rope_head_dim")
        key_dim = sizes.size("qk_nope_head_dim", default=head_dim) + rotary
        return Attention(rank + rotary, sizes.heads * (key_dim + value_dim), window)
    values = sizes.kv_heads * (head_dim + value_dim)
    cached = sizes.hidden_size if sizes.family in _CACHES_HIDDEN_STATES else values
    return Attention(cached, values, window)


def state_values(sizes: ConfigSizes) -> int:
    """Count the values in one layer's recurrent state and convolution window."""
    size, hidden_size = sizes.size, sizes.hidden_size
    if heads := sizes.optional("linear_num_value_heads", "linear_num_heads"):  # DeltaNet.
        key_dim = size("linear_key_head_dim", "linear_head_dim")
        value_dim = size("linear_value_head_dim", "linear_head_dim")
        width = 2 * size("linear_num_key_heads", default=heads) * key_dim + heads * value_dim
        # An indexer in a neighbouring layer keeps the keys and angles of its incomplete group.
        waiting = sizes.optional("indexer_compress_ratio") * (
            sizes.optional("indexer_head_dim") + 2 * sizes.head_dim
        )
        return (
            heads * key_dim * value_dim
            + width * size("linear_conv_kernel_dim", default=4)
            + waiting
        )
    if state := sizes.optional("mamba_d_state", "ssm_state_size", "state_size"):
        width = sizes.optional("mamba_num_heads") * sizes.optional("mamba_head_dim")
        width = width or sizes.optional("mamba_d_ssm")
        width = width or size("mamba_expand", "expand", default=2) * hidden_size
        groups = size("mamba_n_groups", "mamba_ngroups", "n_groups", default=1)
        kernel = size("mamba_d_conv", "conv_kernel", default=4)
        return width * state + (width + 2 * groups * state) * kernel
    rates = sizes.changed(sizes.entries.get("compress_rates"))
    if group := rates.optional("heavily_compressed_attention"):
        # Two overlapping groups, each token with two entries and their two gates.
        return 8 * group * (sizes.head_dim + sizes.optional("index_head_dim"))
    return sizes.optional("conv_L_cache") * hidden_size or sizes.heads * sizes.head_dim**2
