"""A quantised model's weights as a checkpoint, and their comparison with the source's."""

import json
import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from edge_harness.models.dequantised.checkpoint import write_dequantised
from edge_harness.models.dequantised.tensors import CannotMap
from edge_harness.models.model import read_model

from ..support.models import write_checkpoint
from ..support.quantised import GgufFile, write_gguf, zero_a_sector

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "source")


@pytest.fixture
def dequantise(source, tmp_path):
    def check(path):
        models = read_model(str(path)), read_model(str(source))
        return write_dequantised(*models, source, tmp_path)[0]

    return check


def edit_weights(folder, change):
    change(weights := load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_checkpoint_has_the_files_weights_in_the_sources_order(source, dequantise, kind):
    check = dequantise(write_gguf("model.gguf", source, kind))

    assert (check.formats, check.damaged) == ({kind: 16, "F32": 5}, [])
    assert 0.2 < check.worst_tensor_steps < 0.35
    written, stored = load_file("model.safetensors"), gguf.GGMLQuantizationType[kind]
    for name, values in load_file(source / "model.safetensors").items():
        if values.ndim == 2:
            values = gguf.dequantize(gguf.quantize(values, stored), stored)
        np.testing.assert_allclose(written[name], values, rtol=1e-3, atol=1e-7, err_msg=name)


def test_a_tied_head_is_not_written_twice(source, dequantise, tmp_path):
    edit_weights(source, lambda weights: weights.pop("lm_head.weight"))
    assert not dequantise(write_gguf("model.gguf", source)).damaged
    assert "lm_head.weight" not in load_file("model.safetensors")
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_rows_too_small_for_a_float16_scale_are_not_damage(source, dequantise, kind):
    def shrink(weights):
        weights[DOWN] *= np.logspace(0, -9, 64, dtype=np.float32)[:, None]
        weights[DOWN][-1] = 0

    edit_weights(source, shrink)
    assert not dequantise(write_gguf("model.gguf", source, kind)).damaged


def zero_one_block(file):
    file.matrix(1, "down")[3, :18] = 0


def swap_two_rows(file):
    rows = file.matrix(1, "down")
    rows[[3, 4]] = rows[[4, 3]]


def make_a_scale_infinite(file):
    file.matrix(1, "down")[3, :2] = np.float16([np.inf]).view(np.uint8)


def zero_the_tensor(file):
    file.matrix(1, "down")[:] = 0


@pytest.mark.parametrize(
    "damage", [zero_one_block, zero_a_sector, swap_two_rows, make_a_scale_infinite, zero_the_tensor]
)
def test_only_the_damaged_tensor_is_named(source, dequantise, damage):
    damage(GgufFile(path := write_gguf("model.gguf", source)))
    assert [each.split()[0] for each in dequantise(path).damaged] == ["blk.1.ffn_down.weight"]


def test_a_file_that_was_quantised_from_a_coarser_file_is_damaged(source, dequantise, tmp_path):
    def through_4_bits(weights):
        weights[DOWN] = gguf.quants.Q4_0.dequantize(gguf.quants.Q4_0.quantize(weights[DOWN]))

    edit_weights(coarse := write_checkpoint(tmp_path / "coarse"), through_4_bits)
    (damaged,) = dequantise(write_gguf("model.gguf", coarse, "Q8_0")).damaged
    assert damaged.startswith("blk.1.ffn_down.weight (Q8_0) is off by")


def test_weights_that_were_rescaled_into_the_norms_are_not_compared(source, dequantise, tmp_path):
    def rescale(weights):  # The other norms, which are most in Qwen3 and Gemma 2, stay the same.
        for name, values in weights.items():
            values *= 2 if "input_layernorm" in name else 0.5 if re.search("[qkv]_p", name) else 1

    edit_weights(rescaled := write_checkpoint(tmp_path / "rescaled"), rescale)
    check = dequantise(path := write_gguf("model.gguf", rescaled))
    assert (check.damaged, "AWQ" in check.not_checked) == ([], True)
    make_a_scale_infinite(GgufFile(path))
    assert dequantise(path).damaged


def test_norms_that_no_matrix_makes_up_for_are_damaged(source, dequantise):
    file = GgufFile(write_gguf("model.gguf", source))
    for name in ("blk.0.attn", "blk.0.ffn", "blk.1.attn", "blk.1.ffn", "output"):
        file.array(f"{name}_norm.weight")[:] *= 1.03
    assert len(dequantise(file.path).damaged) == 5


@pytest.mark.parametrize(("bias", "damaged"), [(0, []), (0.1, ["blk.1.attn_q.bias (missing)"])])
def test_a_bias_that_the_file_lacks_counts_as_zeros(source, dequantise, bias, damaged):
    path, name = write_gguf("model.gguf", source), "model.layers.1.self_attn.q_proj.bias"
    edit_weights(source, lambda weights: weights.update({name: np.full(64, bias, np.float32)}))
    assert [each.partition(" is ")[0] for each in dequantise(path).damaged] == damaged


def test_a_tensor_that_the_file_lacks_is_named(source, dequantise):
    path = write_gguf("model.gguf", source)
    edit_weights(source, lambda weights: weights.update({"model.extra": np.ones(3, np.float32)}))
    with pytest.raises(CannotMap, match=r"the source's model\.extra"):
        dequantise(path)
