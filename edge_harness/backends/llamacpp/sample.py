"""The tiny GGUF model that `doctor` runs."""

from pathlib import Path

import gguf
import numpy as np

from ..samples import SampleText

_SPECIAL = ("<unk>", "<s>", "</s>")
_WIDTH, _HEADS = 320, 5


def write_counting_gguf(folder: Path) -> SampleText:
    """Write a Llama model in Q8_0 that answers each byte with the next one."""
    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    out = gguf.GGUFWriter(path := folder / "counting.gguf", "llama")
    out.add_block_count(1)
    out.add_context_length(256)
    out.add_embedding_length(_WIDTH)
    out.add_feed_forward_length(_WIDTH)
    out.add_head_count(_HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL] * len(_SPECIAL) + [gguf.TokenType.BYTE] * 256)

    random, one_hot = np.random.default_rng(0), np.eye(len(tokens), _WIDTH)
    small = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    matrices = {
        "token_embd": one_hot,
        "output": np.roll(one_hot, 1, axis=0),
        **{f"blk.0.{name}": random.normal(0, 0.005, (_WIDTH, _WIDTH)) for name in small},
    }
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, values in matrices.items():
        blocks = gguf.quantize(values.astype(np.float32), kind)
        out.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        out.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    letters = [len(_SPECIAL) + letter for letter in b"abcdefghijkl"]
    return SampleText(str(path), letters[:4], letters[4:])
