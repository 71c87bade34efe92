"""Tiny models that `doctor` runs. Each is written in milliseconds, with no download."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_WIDTH, _VOCABULARY = 64, 32


@dataclass(frozen=True)
class SampleGraph:
    """A graph file. Its outputs are compared with those of the same file on the CPU."""

    path: Path


@dataclass(frozen=True)
class SampleText:
    """A text model, a prompt, and the tokens that must follow, if they are known."""

    model: str
    prompt: str | list[int]
    expected: list[int] | None = None


def write_counting_model(folder: Path) -> SampleText:
    """Write a Llama checkpoint that answers each token with the next one, in any precision."""
    from tokenizers import Tokenizer, models

    random, tokens = np.random.default_rng(0), np.eye(_VOCABULARY, _WIDTH)
    layer = "model.layers.0"
    small = [f"self_attn.{it}_proj" for it in "qkvo"]
    small += [f"mlp.{it}_proj" for it in ("gate", "up", "down")]
    norms = ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
    weights = {
        "model.embed_tokens": tokens,
        "lm_head": np.roll(tokens, 1, axis=0),
        **{f"{layer}.{name}": random.normal(0, 0.02, (_WIDTH, _WIDTH)) for name in small},
        **{name: np.ones(_WIDTH) for name in norms},
    }
    header, data = {}, b""
    for name, values in weights.items():
        start, data = len(data), data + values.astype("<f4").tobytes()
        entry = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, len(data)]}
        header[f"{name}.weight"] = entry
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,  # vLLM's attention kernels need a large head.
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "vocab_size": _VOCABULARY,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"<{number}>": number for number in range(_VOCABULARY)}
    Tokenizer(models.WordLevel(words, "<0>")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    return SampleText(str(folder), [1, 2, 3, 4], list(range(5, 13)))
