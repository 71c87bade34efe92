"""Write small GGUF files, and put faults into a GGUF file or an ONNX export in place."""

import asyncio
import json
import os
from contextlib import chdir
from unittest import mock

import gguf
import numpy as np
import onnx
from safetensors.numpy import load_file, save_file

from edge_harness import open_engine
from edge_harness.config.cache import CACHE_VARIABLE

from .models import write_checkpoint

SECTOR_BYTES = 512
_PRINTABLE = 94  # The tiny tokenizer's first tokens are printable ASCII.


def write_quantisable(folder, **changes):
    """Write the tiny checkpoint with weights near 4-bit values, so that it quantises well."""
    path, kind = write_checkpoint(folder, **changes) / "model.safetensors", gguf.quants.Q4_0
    weights = load_file(path)
    for values in (each for each in weights.values() if each.ndim == 2):
        values += 0.8 * (kind.dequantize(kind.quantize(values)) - values)
    weights["lm_head.weight"][_PRINTABLE:] = 0  # llama-server fails on an answer that is not UTF-8.
    save_file(weights, path, {"format": "pt"})
    return folder


def export_int4(checkpoint, cache, variables):
    """Export as a user's run does, and return the export's folder. `variables` are set for it."""

    async def export():
        async with open_engine(route="ort-cpu", model=checkpoint, dtype="int4") as engine:
            return engine.loaded_model.weights.folder

    with mock.patch.dict(os.environ, {**variables, CACHE_VARIABLE: str(cache)}), chdir(cache):
        return asyncio.run(export())


def write_gguf(path, checkpoint, kind="Q4_0"):
    """Convert a tiny Llama as llama.cpp's converter does, with every matrix in one type."""
    config = json.loads((checkpoint / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    out.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(out, checkpoint)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in load_file(checkpoint / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2)
            values = values.reshape(-1, values.shape[-1])
        own = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = names.get_name(name, try_suffixes=(".weight",))
        out.add_tensor(stored, gguf.quantize(values, own), raw_dtype=own)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def _add_tokenizer(out, checkpoint):
    ids = json.loads((checkpoint / "tokenizer.json").read_text())["model"]["vocab"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list([*sorted(ids, key=ids.get), "<end>"])
    out.add_token_types([gguf.TokenType.NORMAL] * len(ids) + [gguf.TokenType.CONTROL])
    out.add_token_merges(["<never> <seen>"])  # llama.cpp refuses an empty list.
    out.add_add_bos_token(False)
    out.add_bos_token_id(len(ids))
    out.add_eos_token_id(len(ids))
    config = json.loads((checkpoint / "tokenizer_config.json").read_text())
    out.add_chat_template(config["chat_template"])


class GgufFile:
    """A GGUF file whose arrays write through to the disk."""

    def __init__(self, path):
        self.path, self._reader = path, gguf.GGUFReader(path, "r+")

    def setting(self, name):
        return self._reader.fields[f"llama.{name}"].parts[-1]

    def scale_rope_base(self, factor):
        self.setting("rope.freq_base")[:] *= factor

    def array(self, name):
        return next(tensor.data for tensor in self._reader.tensors if tensor.name == name)

    def matrix(self, layer, name):
        """Return the bytes of an MLP's matrix, with one row for each output."""
        return self.array(f"blk.{layer}.ffn_{name}.weight")


class OnnxFile:
    """An int4 export whose arrays write through to the disk."""

    def __init__(self, folder):
        self.path, self.model = folder, onnx.load(folder / "model.onnx", load_external_data=False)

    def array(self, prefix):
        tensor = next(it for it in self.model.graph.initializer if it.name.startswith(prefix))
        place = {entry.key: entry.value for entry in tensor.external_data}
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        path, offset = self.path / place["location"], int(place["offset"])
        return np.memmap(path, dtype, "r+", offset, tuple(tensor.dims))

    def scale_rope_base(self, factor):
        cos, sin = self.array("cos_cache"), self.array("sin_cache")
        positions, pairs = cos.shape
        frequencies = np.arctan2(sin[1], cos[1], dtype=float) / factor ** (np.arange(pairs) / pairs)
        angles = np.outer(np.arange(positions), frequencies)
        cos[:], sin[:] = np.cos(angles), np.sin(angles)

    def matrix(self, layer, name):
        packed = self.array(f"model.layers.{layer}.mlp.{name}_proj.MatMul.weight_Q")
        return packed.reshape(len(packed), -1)


def zero_a_sector(file):
    file.matrix(1, "down").reshape(-1)[SECTOR_BYTES : 2 * SECTOR_BYTES] = 0
