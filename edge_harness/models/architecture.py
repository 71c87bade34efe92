"""Read a decoder's dimensions from a checkpoint's config or an onnxruntime-genai config."""

from dataclasses import dataclass
from typing import Any

from .files import unreadable

_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "experts_per_token", "top_k_experts")
_MAX_LAYERS = 10_000
_FULL, _SLIDING, _LINEAR, _NO_CACHE = "full", "sliding", "linear", "none"
_KINDS = {
    **dict.fromkeys(("sliding_attention", "chunked_attention"), _SLIDING),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent", "M"), _LINEAR),
    **dict.fromkeys(("mlp", "moe", "-", "E"), _NO_CACHE),
}
# transformers leaves its defaults out of a nested config.
_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
}
_LONG_AND_SLIDING = {"max_position_embeddings": 131_072, "sliding_window": 4096}
_DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | _LONG_AND_SLIDING | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "gemma3_text": {
        **_LONG_AND_SLIDING,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262_208,
        "sliding_window_pattern": 6,
    },
}


@dataclass(frozen=True)
class Attention:
    """An attention layer's use of the KV cache."""

    values: int
    """The number of cached values per token. With latent attention, the latent vector's size."""
    expanded_values: int
    """The number of key and value elements per token that a step computes with."""
    window: int | None = None


@dataclass(frozen=True)
class Architecture:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden_size: int
    intermediate_size: int
    """The MLP's width. In a mixture of experts, the total width of one token's active experts."""
    vocabulary: int
    context_limit: int
    tied_embeddings: bool
    has_experts: bool
    attention: tuple[Attention, ...]
    linear_layers: int
    state_bytes: int
    """The size of one linear layer's state per sequence. It does not grow with the sequence."""

    @property
    def embedding_values(self) -> int:
        return self.vocabulary * self.hidden_size

    def kv_bytes_per_token(self, value_bytes: int) -> int:
        """Return the KV cache bytes that one token adds before any sliding window is full."""
        return sum(layer.values for layer in self.attention) * value_bytes


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with its nested language-model section merged into the top level."""
    for key in _NESTED_CONFIGS:
        if isinstance(nested := config.get(key), dict):
            config = {**_DEFAULTS.get(str(nested.get("model_type")), {}), **config, **nested}
    return config


@dataclass(frozen=True)
class _Config:
    entries: dict[str, Any]
    source: str

    def size(self, *keys: str, default: int | None = None, below: int = 2**31) -> int:
        """Return the size under the first key present. With a default, 0 also counts as missing."""
        given = (self.entries.get(key) for key in keys)
        value = next((it for it in given if it is not None and (it or default is None)), default)
        if isinstance(value, list) and value and all(type(each) is int for each in value):
            value = max(value)  # The list has one size per layer.
        if type(value) is not int or not (0 < value < below or value == default):
            raise unreadable(
                f'{self.source} has no usable "{keys[0]}" (found {value!r:.40}).',
                "Check that this is a decoder-only language model, and add that size to the file.",
            )
        return value

    def optional(self, *keys: str) -> int:
        return self.size(*keys, default=0)


def read_architecture(config: dict[str, Any], source: str) -> Architecture:
    """Read a decoder's dimensions from `config`. `source` names the file in error messages."""
    sizes = _Config(text_config(config), source)
    size, entries = sizes.size, sizes.entries
    hidden_size = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head", "n_heads")
    one_kv_head = entries.get("multi_query") and not entries.get("new_decoder_architecture")
    kv_heads = 1 if one_kv_head else size("num_key_value_heads", "num_kv_heads", default=heads)
    head_dim = size("head_dim", "head_size", "kv_channels", default=max(1, hidden_size // heads))
    layers = size("num_hidden_layers", "n_layer", "n_layers", "num_layers", below=_MAX_LAYERS)
    window = _window(sizes)
    kinds = _layer_kinds(sizes, layers, bool(window))
    sliding = _attention(sizes, heads, kv_heads, head_dim, window)
    full_kv_heads = size("num_global_key_value_heads", default=kv_heads)
    full = _attention(sizes, heads, full_kv_heads, size("global_head_dim", default=head_dim))
    by_kind = {_SLIDING: sliding, _FULL: full}
    return Architecture(
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        hidden_size=hidden_size,
        intermediate_size=_mlp_width(sizes, hidden_size),
        vocabulary=size("vocab_size"),
        context_limit=size(
            "context_length", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
        ),
        tied_embeddings=entries.get("tie_word_embeddings") is not False,
        has_experts=bool(sizes.optional(*_ACTIVE_EXPERTS)),
        attention=tuple(by_kind[kind] for kind in kinds if kind in by_kind),
        linear_layers=kinds.count(_LINEAR),
        state_bytes=4 * _state_values(sizes, hidden_size, heads * head_dim**2),
    )


def _window(sizes: _Config) -> int | None:
    window = sizes.entries.get("sliding_window") or sizes.entries.get("attention_chunk_size")
    is_used = sizes.entries.get("use_sliding_window") is not False
    return window if is_used and type(window) is int and window > 0 else None


def _layer_kinds(sizes: _Config, layers: int, has_window: bool) -> list[str]:
    """Return each layer's kind. An unknown kind counts as full attention, the most costly kind."""
    entries, numbers = sizes.entries, range(layers)
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if isinstance(listed := entries.get(key), list | str) and len(listed) >= layers:
            return [_KINDS.get(str(kind), _FULL) for kind in listed[:layers]]
    if period := sizes.optional("full_attention_interval", "attn_layer_period"):
        offset = entries.get("attn_layer_offset", period - 1)
        return [_FULL if number % period == offset else _LINEAR for number in numbers]
    if not has_window:
        return [_FULL] * layers
    period = entries.get("sliding_window_pattern", 2 if "attn_logit_softcapping" in entries else 0)
    if type(period) is int and period > 0:
        return [_SLIDING if (number + 1) % period else _FULL for number in numbers]
    first = sizes.optional("max_window_layers")
    return [_SLIDING if number >= first else _FULL for number in numbers]


def _attention(
    sizes: _Config, heads: int, kv_heads: int, head_dim: int, window: int | None = None
) -> Attention:
    value_dim = sizes.size("v_head_dim", default=head_dim)
    if rank := sizes.optional("kv_lora_rank"):
        rotary = sizes.optional("qk_rope_head_dim")
        key_dim = sizes.size("qk_nope_head_dim", default=head_dim) + rotary
        return Attention(rank + rotary, heads * (key_dim + value_dim), window)
    values = kv_heads * (head_dim + value_dim)
    return Attention(values, values, window)


def _mlp_width(sizes: _Config, hidden_size: int) -> int:
    dense = sizes.size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden_size)
    expert = sizes.size("moe_intermediate_size", default=dense)
    routed = sizes.optional(*_ACTIVE_EXPERTS) * expert
    shared = sizes.optional("shared_expert_intermediate_size", "shared_intermediate_size")
    return max(dense, routed + (shared or sizes.optional("n_shared_experts") * expert))


def _state_values(sizes: _Config, hidden_size: int, square_heads: int) -> int:
    """Count the values in one linear layer's recurrent state and convolution window."""
    size = sizes.size
    if heads := sizes.optional("linear_num_value_heads"):  # Gated DeltaNet.
        key_dim, value_dim = size("linear_key_head_dim"), size("linear_value_head_dim")
        width = 2 * size("linear_num_key_heads", default=heads) * key_dim + heads * value_dim
        return heads * key_dim * value_dim + width * size("linear_conv_kernel_dim", default=4)
    if state := sizes.optional("mamba_d_state", "ssm_state_size"):
        width = sizes.optional("mamba_num_heads") * sizes.optional("mamba_head_dim")
        width = width or size("mamba_expand", default=2) * hidden_size
        convolved = width + 2 * size("mamba_n_groups", "n_groups", default=1) * state
        return width * state + convolved * size("mamba_d_conv", "conv_kernel", default=4)
    return sizes.optional("conv_L_cache") * hidden_size or square_heads
