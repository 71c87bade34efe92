"""Build a tiny model of any family in transformers, from the family's default config."""

import torch
import transformers

# The sizes differ from each other, so that a formula with the wrong size gives a wrong result.
SIZES = {
    64: "hidden_size adapter_in_dim adapter_input_size adapter_out_dim adapter_output_size "
    "n_embd d_model emb_dim embedding_size embedding_dim lru_width word_embed_proj_dim "
    "input_embedding_size output_embedding_size attention_hidden_size",
    48: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff "
    "d_inner dim_ff moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "dense_intermediate_size feed_forward_size moe_shared_expert_intermediate_size "
    "prefix_dense_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "swa_num_key_value_heads swa_num_attention_heads linear_num_value_heads index_n_heads "
    "linear_num_heads",
    2: "num_key_value_heads num_kv_heads kv_n_heads linear_num_key_heads num_experts_per_tok "
    "moe_topk moe_k top_k_experts experts_per_token num_experts_per_token o_groups",
    1: "n_group topk_group n_groups mamba_n_groups num_global_key_value_heads num_expert_group",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    8: "rotary_dim qk_rope_head_dim mamba_d_state ssm_state_size state_size "
    "linear_key_head_dim hidden_size_per_layer_input laurel_rank mamba_chunk_size "
    "chunk_size linear_head_dim",
    12: "linear_value_head_dim qk_nope_head_dim",
    20: "kv_lora_rank q_lora_rank o_lora_rank",
    24: "index_head_dim",
    32: "head_dim kv_channels dim_head",
    40: "v_head_dim global_head_dim swa_head_dim",
    300: "vocab_size vocab_size_per_layer_input",
}
TINY = {key: size for size, keys in SIZES.items() for key in keys.split()}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_MIXED = ["linear_attention", "full_attention", "linear_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_INDEXER |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
_GEMMA4 = {"num_kv_shared_layers": 6, "attention_k_eq_v": True}
_GEMMA4["per_layer_config"] = {
    f"{layer:02}": {"head_dim": 48, "num_key_value_heads": 1} for layer in range(5, 30, 6)
}
# What a family needs to be built at all, or to use the features that change its cache.
CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [9, 18, 27]},
    "blenderbot": {"encoder_layers": 24},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [4, 6, 6]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "dots1": {"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"head_dim": 20},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "granitemoehybrid": _MAMBA | {"num_hidden_layers": 3, "layer_types": _MIXED},
    "helium": {"head_dim": 16},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 30,
        "index_n_heads": 2,
    },
    "ministral": {"head_dim": 32},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemotron": {"num_key_value_heads": 2},
    "phi": {"hidden_size": 128},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 6},
    "xlnet": {"d_head": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
}
CHANGES["dots3_note"] = CHANGES["dots3_note_text"]


def shrink(config, sizes):
    """Return the config with tiny sizes. It keeps the family's number and order of layers."""
    tiny = {}
    if "kv_lora_rank" in config:
        sizes = sizes | {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 20}
    for key, value in config.items():
        if isinstance(value, dict):
            value = shrink(value, sizes)
        elif key in sizes and type(value) is int and value > 0:
            value = sizes[key]
        elif key in sizes and isinstance(value, list):
            value = [sizes[key]] * len(value)
        elif str(key).endswith(("_token_id", "_token_index")) and type(value) is int:
            value = min(value, 299)
        tiny[key] = value
    return merged(tiny, CHANGES.get(config.get("model_type"), {}))


def merged(config, changes):
    nested = {key: it for key, it in changes.items() if isinstance(config.get(key), dict) and it}
    return config | changes | {key: merged(config[key], it) for key, it in nested.items()}


def tiny_config(kind, **changes):
    if kind.model_type.startswith("musicgen"):  # Its causal model takes the decoder's config.
        kind = kind.sub_configs["decoder"]
    entries = kind().to_dict()
    if "is_decoder" in entries:
        entries["is_decoder"] = True
    if "is_encoder_decoder" in entries:
        entries["is_encoder_decoder"] = False
    return kind.from_dict(shrink(entries, TINY | changes))


def build(config, make=transformers.AutoModelForCausalLM.from_config):
    with torch.device("meta"):
        model = make(config)
    if (count := model.num_parameters()) > 60e6:
        raise MemoryError(f"the model still has {count} parameters")
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):  # Sizes do not depend on the values.
        tensor.data.fill_(0.01 if tensor.is_floating_point() else 0)
    model.config.architectures = [type(model).__name__]
    return model.eval()
