import hashlib
import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

from edge_harness import Refused
from edge_harness.models.architecture import read_architecture
from edge_harness.models.graphs.outline import read_outline
from edge_harness.models.model import read_model

from ..support.models import CONFIG, write_checkpoint


def sizes(layers, heads, kv_heads, hidden=4096, **more):
    named = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": hidden}
    return CONFIG | {"num_hidden_layers": layers, **named, **more}


DELTA_NET = {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID = sizes(32, 16, 4, head_dim=256, **DELTA_NET)
LINEAR = HYBRID | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}
SLIDING = sizes(36, 64, 8, head_dim=64, sliding_window=128)
LATENT = sizes(61, 128, 128, kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128)
GEMMA4 = sizes(2, 4, 2, 64, model_type="gemma4_text", head_dim=32, global_head_dim=48) | {
    "layer_types": ["sliding_attention", "full_attention"],
    "num_global_key_value_heads": 1,
}


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "model")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (sizes(30, 9, 3, 576), 23_040),
        (sizes(64, 64, 8, 5120, head_dim=128), 262_144),
        (LINEAR, 32_768),
        (HYBRID | {"full_attention_interval": 4}, 32_768),
        (SLIDING | {"layer_types": ["sliding_attention", "full_attention"] * 18}, 73_728),
        (LATENT, 70_272),
        (sizes(4, 8, None, 512, multi_query=True), 1024),
        (sizes(4, 8, 2, 512, hybrid_override_pattern="M*-E", ssm_state_size=16), 512),
        # Published configs use older keys than the ones that transformers saves today.
        (sizes(8, 6, 3, 96, model_type="lfm2", full_attn_idxs=[1, 4, 7]), 576),
        (sizes(15, 6, 3, 96, model_type="gemma3n_text", head_dim=24, num_kv_shared_layers=5), 2880),
        (LATENT | {"model_type": "deepseek_v32", "index_head_dim": 128}, 70_272 + 61 * 128 * 2),
        (GEMMA4, 2 * 2 * (2 * 32 + 2 * 48)),
        (GEMMA4 | {"attention_k_eq_v": True}, 2 * 2 * (2 * 32 + 1 * 48)),
        (sizes(2, 4, 2, 64, model_type="qwen3"), 2 * 2 * 2 * 2 * 128),
    ],
)
def test_kv_bytes_per_token(config, expected):
    for nested in (config, {"text_config": config}, {"thinker_config": {"text_config": config}}):
        assert read_architecture(nested, "config.json").kv_bytes_per_token(2) == expected


@pytest.mark.parametrize(
    ("more", "sliding"),
    [
        ({}, 36),
        ({"use_sliding_window": False}, 0),
        ({"use_sliding_window": True, "max_window_layers": 30}, 6),
        ({"sliding_window_pattern": 6}, 30),
        ({"attn_logit_softcapping": 50.0}, 18),
    ],
)
def test_sliding_window_layers(more, sliding):
    layers = read_architecture(SLIDING | more, "config.json").attention
    assert sum(layer.window == 128 for layer in layers) == sliding


def test_a_nested_config_may_leave_sizes_to_their_defaults():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    read = read_architecture({"model_type": "gemma3", "text_config": text}, "")

    assert read.kv_bytes_per_token(2) == 34 * 4 * 256 * 2 * 2
    assert sum(layer.window is None for layer in read.attention) == 5


def test_linear_layers_keep_a_state_and_experts_widen_a_step():
    assert read_architecture(LINEAR, "").state_bytes > 32 * 128 * 128 * 4
    experts = {"moe_intermediate_size": 768, "num_experts_per_tok": 8, "n_shared_experts": 1}
    assert read_architecture(CONFIG | experts, "").intermediate_size == 9 * 768


@pytest.mark.parametrize(
    ("file", "scheme", "expected"),
    [
        ("config.json", {"quant_method": "awq"}, "awq"),
        ("config.json", {"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ("config.json", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ("config.json", {"quant_method": "compressed-tensors", "format": "nvfp4-pack"}, "nvfp4"),
        (
            "config.json",
            {"config_groups": {"a": {"weights": {"type": "float", "num_bits": 8}}}},
            "fp8",
        ),
        ("config.json", {"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "nvfp4"),
        ("quantize_config.json", {"bits": 4}, "gptq"),
    ],
)
def test_a_quantised_checkpoint_is_named_and_its_packed_weights_keep_their_size(
    checkpoint, file, scheme, expected
):
    content = CONFIG | {"quantization_config": scheme} if file == "config.json" else scheme
    (checkpoint / file).write_text(json.dumps(content))
    tensors = {"qweight": np.ones(100, np.int32), "scales": np.ones(10, np.float16)}
    save_file(tensors, checkpoint / "model.safetensors")
    weights = read_model(str(checkpoint)).weights

    assert (weights.quantisation, weights.dtype, weights.stored_bytes) == (expected, "float16", 420)
    assert weights.bytes_as("float32") == 440


def test_a_pickle_is_sized_by_its_length_and_not_counted_beside_safetensors(checkpoint):
    alone = read_model(str(checkpoint)).weights
    (checkpoint / "pytorch_model.bin").write_bytes(bytes(4000))
    assert read_model(str(checkpoint)).weights == alone

    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "config.json").write_text(json.dumps(CONFIG | {"torch_dtype": "float32"}))
    assert read_model(str(checkpoint)).weights.bytes_as("bfloat16") == 2000


def test_an_index_may_not_leave_its_folder(checkpoint):
    (checkpoint / "model.safetensors").rename(checkpoint.parent / "other.safetensors")
    index = {"weight_map": {"a": "../other.safetensors"}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(Refused, match="outside its folder"):
        read_model(str(checkpoint))


def test_each_weight_file_has_its_digest(checkpoint):
    expected = hashlib.sha256((checkpoint / "model.safetensors").read_bytes()).hexdigest()
    assert read_model(str(checkpoint)).digests() == {"model.safetensors": expected}


def test_an_outline_is_the_graph_without_its_large_weights(tmp_path):
    weights = [numpy_helper.from_array(np.ones(size), f"w{size}") for size in (4, 1 << 15)]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.DOUBLE, [None])
    node = helper.make_node("Concat", ["w4", "w32768"], ["y"], axis=0)
    model = helper.make_model(helper.make_graph([node], "g", [], [output], weights))
    onnx.save(model, path := tmp_path / "model.onnx")
    model.graph.initializer[1].ClearField("raw_data")
    assert read_outline(path) == model

    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(Refused, match="not an ONNX model"):
        read_outline(path)


def test_8_bit_floats_without_a_scheme_are_budgeted_as_they_are_loaded(checkpoint):
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [64], "data_offsets": [0, 64]}})
    content = len(header).to_bytes(8, "little") + header.encode() + bytes(64)
    (checkpoint / "model.safetensors").write_bytes(content)
    assert read_model(str(checkpoint)).weights.bytes_as("float32") == 256
