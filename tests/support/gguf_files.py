"""Small GGUF models for the tests of the reader, the planner and the llama.cpp backend."""

from pathlib import Path

import gguf
import numpy as np

WIDTH, VOCABULARY, FIRST_BYTE = 256, 256 + 3, 3
LETTERS = b"abcdefghijklmnopqrstuvwxyz"
SIZES = {
    "context_length": 4096,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "attention.head_count": 4,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def write_alphabet(
    path, kind="Q8_0", layers=2, family="llama", entries=None, tensors=None, **writer_options
):
    """Write a Llama that recites the alphabet without end, and return its first file.

    `entries` and `tensors` replace parts of it, and None removes one. `tensors` gives types.
    """
    out = gguf.GGUFWriter(path, family, **writer_options)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    metadata = {
        **{f"{family}.{key}": value for key, value in {**SIZES, "block_count": layers}.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * FIRST_BYTE + [6] * 256,  # Control, and byte.
    }
    for key, value in (metadata | (entries or {})).items():
        if type(value) is int:
            out.add_uint32(key, value)
        elif value is not None:
            out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    for name, values in _weights(layers).items():
        default = kind if values.ndim == 2 else "F32"
        if own := (tensors or {}).get(name, default):
            own = gguf.GGMLQuantizationType[own]
            stored = gguf.quantize(values.astype(np.float32), own)
            out.add_tensor(f"{name}.weight", stored, raw_dtype=own)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return out.format_shard_names(Path(path))[0]


def _weights(layers):
    letters = FIRST_BYTE + np.frombuffer(LETTERS, np.uint8).astype(int)
    embedding, output = np.zeros((2, VOCABULARY, WIDTH))
    following = np.zeros(VOCABULARY, int)  # Every other token is followed by "a".
    following[letters] = np.roll(range(len(letters)), -1)
    embedding[range(VOCABULARY), following] = output[letters, range(len(letters))] = 1
    weights = {"token_embd": embedding, "output": output, "output_norm": np.ones(WIDTH)}
    random = np.random.default_rng(0)
    for layer in range(layers):
        weights |= {f"blk.{layer}.{it}": random.normal(0, 0.002, (WIDTH, WIDTH)) for it in MATRICES}
        weights |= {f"blk.{layer}.{it}_norm": np.ones(WIDTH) for it in ("attn", "ffn")}
    return weights
