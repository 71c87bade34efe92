"""Read a decoder's dimensions from a checkpoint's config or an onnxruntime-genai config."""

from dataclasses import dataclass
from typing import Any

from .cache import Attention, read_cache, state_values
from .config import ConfigSizes, text_config
from .families import family_defaults

_ACTIVE_EXPERTS = ("num_experts_per_tok", "experts_per_token", "top_k_experts")
_CONTEXT_LIMIT = (
    "context_length",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "model_max_length",
)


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
    is_cache_known: bool = True
    """Whether the cache sizes are exact. If not, they are an upper bound."""

    @property
    def embedding_values(self) -> int:
        return self.vocabulary * self.hidden_size

    def kv_bytes_per_token(self, value_bytes: int) -> int:
        """Return the KV cache bytes that one token adds before any sliding window is full."""
        return sum(layer.values for layer in self.attention) * value_bytes


def read_architecture(config: dict[str, Any], source: str, is_export: bool = False) -> Architecture:
    """Read a decoder's dimensions from `config`. `source` names the file in error messages.

    An export's KV cache size is exact in every family, because the graph's inputs are checked.
    """
    entries = text_config(config)
    sizes = ConfigSizes(family_defaults(str(entries.get("model_type"))) | entries, source)
    hidden_size, cache = sizes.hidden_size, read_cache(sizes, is_export)
    return Architecture(
        layers=sizes.layers,
        heads=sizes.heads,
        kv_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        hidden_size=hidden_size,
        intermediate_size=_mlp_width(sizes, hidden_size),
        vocabulary=sizes.size("vocab_size"),
        context_limit=sizes.size(*_CONTEXT_LIMIT),
        tied_embeddings=entries.get("tie_word_embeddings") is not False,
        has_experts=bool(sizes.optional(*_ACTIVE_EXPERTS)),
        attention=cache.attention,
        linear_layers=cache.linear_layers,
        state_bytes=4 * state_values(sizes),
        is_cache_known=cache.is_known,
    )


def _mlp_width(sizes: ConfigSizes, hidden_size: int) -> int:
    dense = sizes.size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden_size)
    expert = sizes.size("moe_intermediate_size", default=dense)
    routed = sizes.optional(*_ACTIVE_EXPERTS) * expert
    shared = sizes.optional("shared_expert_intermediate_size", "shared_intermediate_size")
    return max(dense, routed + (shared or sizes.optional("n_shared_experts") * expert))
