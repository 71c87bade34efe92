"""Read a decoder's dimensions from a GGUF header, as llama.cpp lays out its caches."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..architecture import Architecture
from ..architecture.cache import Attention
from .header import BadHeader, GgufTensor

_MAX_LAYERS, _MAX_SIZE = 4096, 1 << 31
# In these families, every Nth layer attends to the whole context and the others to a window.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "cohere2": 4, "gpt-oss": 2}
_STATE_TENSORS = ("ssm_", "shortconv", "time_mix_")


@dataclass(frozen=True)
class _Entries:
    """The header's entries for one family, such as `llama.block_count`."""

    metadata: Mapping[str, Any]
    family: str

    def get(self, key: str) -> Any:
        return self.metadata.get(f"{self.family}.{key}")

    def size(self, key: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
        """Return an entry, or the largest of its values if it has one for each layer."""
        return max(self.per_layer(key, 1, default, most))

    def per_layer(
        self, key: str, layers: int, default: int | None = None, most: int = _MAX_SIZE
    ) -> list[int]:
        if (value := default if self.get(key) is None else self.get(key)) is None:
            raise BadHeader(f"has no {self.family}.{key} in its header")
        values = value if isinstance(value, list) else [value] * layers
        least = 1 if default is None else 0
        if len(values) < layers or any(
            type(it) is not int or not least <= it <= most for it in values
        ):
            raise BadHeader(f"is damaged: its {self.family}.{key} is {value!r:.40}")
        return values


def read_sizes(
    family: str, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]
) -> tuple[Architecture, tuple[int, ...]]:
    """Return the dimensions, and the numbers of the layers that have a KV cache."""
    entries = _Entries(metadata, family)
    layers, hidden_size = (
        entries.size("block_count", most=_MAX_LAYERS),
        entries.size("embedding_length"),
    )
    parts: dict[int | None, set[str]] = defaultdict(set)
    for tensor in tensors.values():
        parts[tensor.layer].update(tensor.name.split(".")[2:3])
    if missing := [number for number in range(layers) if number not in parts]:
        raise BadHeader(f"is damaged: it claims {layers} layers, and layer {missing[0]} is missing")
    embedding = tensors.get("token_embd.weight")
    if not embedding or embedding.shape[1:] != (hidden_size,):
        raise BadHeader(f"is damaged: it has no token embedding of the width {hidden_size}")

    words = metadata.get("tokenizer.ggml.tokens")
    if isinstance(words, range) and len(words) != (rows := embedding.shape[0]):
        raise BadHeader(f"is damaged: it has {len(words):,} tokens, and embeddings for {rows:,}")

    heads = entries.size("attention.head_count", 0, most=hidden_size)
    kv_heads = entries.per_layer("attention.head_count_kv", layers, heads)
    key_dim = entries.size("attention.key_length", hidden_size // max(heads, 1))
    values = key_dim + entries.size("attention.value_length", key_dim)
    stateful = {it for it in range(layers) if any(n.startswith(_STATE_TENSORS) for n in parts[it])}
    # A linear-attention layer also has `attn_qkv`, but no `attn_k`.
    cached = [it for it in range(layers) if it not in stateful or "attn_k" in parts[it]]
    cached = [it for it in cached if kv_heads[it]]
    windows = _windows(entries, layers)
    experts = entries.size("expert_used_count", 0)
    dense = entries.size("feed_forward_length", 0, most=max(it.values for it in tensors.values()))
    routed = experts * entries.size("expert_feed_forward_length", dense)
    is_plain = not (stateful or entries.get("attention.kv_lora_rank"))
    return Architecture(
        layers=layers,
        heads=heads,
        kv_heads=max(kv_heads),
        head_dim=key_dim,
        hidden_size=hidden_size,
        intermediate_size=max(dense, routed + entries.size("expert_shared_feed_forward_length", 0)),
        vocabulary=embedding.shape[0],
        context_limit=entries.size("context_length"),
        tied_embeddings="output.weight" not in tensors,
        has_experts=bool(experts),
        attention=tuple(
            Attention(kv_heads[it] * values, kv_heads[it] * values, (windows or {}).get(it))
            for it in cached
        ),
        linear_layers=len(stateful),
        state_bytes=4 * _state_values(entries, hidden_size),
        is_cache_known=is_plain and windows is not None,
    ), tuple(cached)


def _windows(entries: _Entries, layers: int) -> dict[int, int | None] | None:
    """Return each layer's sliding window, or None if the header does not say which layers slide."""
    window = entries.size("attention.sliding_window", 0)
    pattern = entries.get("attention.sliding_window_pattern")
    pattern = pattern or _FULL_ATTENTION_EVERY.get(entries.family)
    if not window:
        return dict.fromkeys(range(layers))
    if type(pattern) is int:
        pattern = [(number + 1) % pattern for number in range(layers)]
    if not isinstance(pattern, list) or len(pattern) < layers:
        return None
    return {number: window if slides else None for number, slides in enumerate(pattern)}


def _state_values(entries: _Entries, hidden_size: int) -> int:
    """Count the values in one layer's recurrent state and convolution window."""
    if head := entries.size("wkv.head_size", 0):
        return hidden_size * (head + entries.size("token_shift_count", 2))
    width, state = entries.size("ssm.inner_size", 0), entries.size("ssm.state_size", 0)
    convolved = width + 2 * entries.size("ssm.group_count", 0) * state
    short = entries.size("shortconv.l_cache", 0) * hidden_size
    return width * state + convolved * entries.size("ssm.conv_kernel", 0) + short
