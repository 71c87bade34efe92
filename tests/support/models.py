"""Models small enough to build for each test run."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "vocab_size": 257,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_tokenizer(folder, **config):
    """Write a tokenizer with one token per byte, so that every non-ASCII character is split."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


def write_checkpoint(folder, **changes):
    """Write a Llama with seeded random weights, large enough that context affects each token."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (257, 64), "lm_head": (257, 64)}
    norms = ["model.norm"]
    for layer in ("model.layers.0", "model.layers.1"):
        for name, rows in {"q": 64, "k": 32, "v": 32, "o": 64}.items():
            shapes[f"{layer}.self_attn.{name}_proj"] = (rows, 64)
        for name, shape in {"gate": (128, 64), "up": (128, 64), "down": (64, 128)}.items():
            shapes[f"{layer}.mlp.{name}_proj"] = shape
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    tensors = {name: random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    tensors |= {name: np.ones(64) for name in norms}
    weights = {f"{name}.weight": value.astype(np.float32) for name, value in tensors.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return write_tokenizer(folder)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
