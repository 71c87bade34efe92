"""Read sizes from a model's config, whichever family's names it uses."""

from dataclasses import dataclass
from typing import Any

from ..files import unreadable

_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_HEADS = (
    "num_attention_heads",
    "decoder_attention_heads",
    "num_decoder_attention_heads",
    "attention_heads",
    "num_heads",
    "n_heads",
    "n_head",
)
_HEAD_DIM = (
    "head_dim",
    "head_size",
    "attention_head_dim",
    "attention_head_size",
    "kv_channels",
    "dim_head",
)
_LAYERS = (
    "num_hidden_layers",
    "decoder_layers",
    "num_decoder_layers",
    "n_layer",
    "n_layers",
    "num_layers",
)
_MAX_LAYERS = 10_000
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


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with its nested language-model section merged into the top level."""
    for key in _NESTED_CONFIGS:
        if isinstance(nested := config.get(key), dict):
            config = {**_DEFAULTS.get(str(nested.get("model_type")), {}), **config, **nested}
    return config


@dataclass(frozen=True)
class ConfigSizes:
    """A reader that returns a config's entries as validated sizes."""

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

    def listed(self, *keys: str) -> list[Any] | None:
        """Return the first list under these keys. A pattern in a string is a list of letters."""
        given = (self.entries.get(key) for key in keys)
        return next((list(it) for it in given if isinstance(it, list | str)), None)

    def changed(self, changes: object) -> "ConfigSizes":
        """Return a copy with the entries in `changes`, if that is a dictionary."""
        more = changes if isinstance(changes, dict) else {}
        return ConfigSizes(self.entries | more, self.source)

    @property
    def family(self) -> str:
        return str(self.entries.get("model_type"))

    @property
    def hidden_size(self) -> int:
        return self.size("hidden_size", "n_embd", "d_model", "emb_dim")

    @property
    def heads(self) -> int:
        return self.size(*_HEADS)

    @property
    def kv_heads(self) -> int:
        if self.entries.get("multi_query") and not self.entries.get("new_decoder_architecture"):
            return 1
        with_dbrx = self.changed(self.entries.get("attn_config"))
        return with_dbrx.size(
            "num_key_value_heads", "num_kv_heads", "kv_n_heads", default=self.heads
        )

    @property
    def head_dim(self) -> int:
        return self.size(*_HEAD_DIM, default=max(1, self.hidden_size // self.heads))

    @property
    def layers(self) -> int:
        counted = len(self.listed("layers_block_type", "attn_layers") or ())
        if self.family == "longcat_flash":  # Each layer there has two attention blocks.
            return 2 * self.size("num_layers", below=_MAX_LAYERS)
        return self.size(*_LAYERS, default=counted or None, below=_MAX_LAYERS)
