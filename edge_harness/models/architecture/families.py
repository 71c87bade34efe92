"""What is known about each family, by the `model_type` of its language model.

integration/test_families.py compares these tables with tiny models of the installed transformers.
"""

_MEASURED = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba bart beam bert
    bert-generation big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom
    camembert codegen cohere cohere2 cohere2_moe cohere_compass_text cpmant ctrl cwm data2vec-text
    dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 diffllama doge dory dots1
    dots3_note_text electra emu3_text_model ergo ernie ernie4_5 ernie4_5_moe exaone exaone4
    exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint gemma gemma2 gemma3_text gemma3n_text
    gemma4_text gemma4_unified_text git glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode
    gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4
    hyperclovax inkling2_loop_text inkling2_text inkling_text internlm3 iquestcoder jais2 jamba
    jetmoe kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4_text
    longcat_flash mamba mamba2 marian mbart megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe
    minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral mllama_text_model
    modernbert-decoder moshi mpt musicgen_decoder musicgen_melody_decoder mvp nanochat nemotron
    nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt opt param2moe pegasus persimmon phi
    phi3 phi4_multimodal phimoe plbart prophetnet qwen2 qwen2_moe qwen3 qwen3_5_moe_text
    qwen3_5_text qwen3_moe qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text recurrent_gemma
    reformer rembert roberta roberta-prelayernorm roc_bert roformer rwkv sarvam_mla sarvam_moe
    seed_oss smollm3 solar_open stablelm starcoder2 trocr vaultgemma whisper xglm xlm xlm-roberta
    xlm-roberta-xl xlnet xlstm xmod youtu zamba zamba2 zaya
    """
MEASURED_FAMILIES = frozenset(_MEASURED.split())
"""The families whose computed cache size was tested against a real model's cache."""

# In these families, a config without "head_dim" does not mean hidden size divided by heads.
_HEAD_DIMS = {
    64: "gpt_oss mamba2 param2moe sarvam_moe",
    128: """
        afmoe beam cohere2_moe cwm ernie4_5 flint glm glm4 helium hrm_text hy_v3 inkling2_loop_text
        inkling2_text inkling_text internlm3 iquestcoder kolibri1 kolibri1_1 laguna lara_mini lfm3
        llama4_text mellum minicpm5_moe minimax_m2 minimax_m3_vl_text ministral3 nemotron_h qwen3
        seed_oss solar_open zaya
        """,
    192: "mimo_v2_flash",
    256: """
        dory gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text qwen3_5_moe_text
        qwen3_5_text qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text vaultgemma
        """,
    512: "deepseek_v4",
}
_WITHOUT_POSITION_LIMIT = (
    "bailing_hybrid bloom cpmant falcon_mamba kimi_linear mamba mamba2 recurrent_gemma rwkv xlnet "
    "xlstm"
)
_DEFAULTS = [
    *((names, "head_dim", size) for size, names in _HEAD_DIMS.items()),
    ("gemma4_text gemma4_unified_text", "global_head_dim", 512),
    ("gemma4_text gemma4_unified_text", "attention_k_eq_v", False),
    ("falcon_mamba mamba rwkv", "num_attention_heads", 1),
    (_WITHOUT_POSITION_LIMIT, "max_position_embeddings", 1 << 20),
]


def family_defaults(family: str) -> dict[str, int]:
    """Return the values for the entries that a config of this family can leave out."""
    return {key: value for names, key, value in _DEFAULTS if family in names.split()}
