"""What the general rule for tiny models cannot know. A type that lacks an entry which it needs is listed as not tried."""

# Values that published models have in place of a default, and that change which layers there are.
VARIANTS = [
    {"q_lora_rank": None},
    {"q_lora_rank": 128},
    {"feed_forward_proj": "gated-gelu", "is_gated_act": True},
    {"word_embed_proj_dim": 128},
    {"embedding_size": 128},
    {"is_decoder": True, "add_cross_attention": True},
    {"mlp_only_layers": [0]},
    {"moe_layers": [1], "interleave_moe_layer_step": 2},
    {"n_shared_experts": 1, "num_shared_experts": 1, "moe_num_shared_experts": 1, "shared_intermediate_size": 256},
    {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256},
    {"num_local_experts": 0},
]

SMALL_TIMM = {"architecture": "test_vit"}


def multimodal_rope(width, inner, share=1):
    pairs = int(width // 8 * share)
    sections = [pairs // 2, pairs // 4, pairs // 4]
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}}


def multimodal(width, inner):
    return {"text_config": multimodal_rope(width, inner)}


def mamba_heads(width, inner):
    return {"mamba_n_heads": 8, "mamba_d_head": width // 4, "mamba_d_state": 128, "mamba_chunk_size": 16}


def grouped_routing(width, inner):
    return {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def gemma3n_text(width, inner):
    return {"intermediate_size": [inner, inner], "hidden_size_per_layer_input": 128, "laurel_rank": 128}


def gemma4_towers(width, inner):
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision = {"intermediate_size": inner, "num_key_value_heads": 4, "position_embedding_size": 64}
    return {"vision_config": {**sizes, **vision}, "audio_config": {**sizes, "output_proj_dims": width}}


def qwen4_text(width, inner):
    indexer = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 8}
    return {**indexer, "indexer_compress_ratio": 2, "hc_lowrank": 128, "ple_embed_dim": width}


def zamba2(width, inner):
    attention = {"attention_hidden_size": 2 * width, "attention_head_dim": width // 2, "kv_channels": width // 4}
    return {**attention, "mamba_headdim": width // 4, "hybrid_layer_ids": [1], "num_query_groups": 4}


def ernie_vision(width, inner):
    pairs = width // 8
    rope = {"mrope_section": [3 * pairs // 8, 3 * pairs // 8, pairs // 4]}
    return {"text_config": {"rope_parameters": rope, "moe_intermediate_size": [inner, inner]}}


def pair(encoder, decoder):
    def settings(width, inner):
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 2, "num_attention_heads": 4}
        text = {"model_type": decoder, "vocab_size": 384, "is_decoder": True, "add_cross_attention": True, **sizes}
        return {"encoder": {"model_type": encoder, "vocab_size": 384, "image_size": 64, **sizes}, "decoder": text}

    return settings


# For each type, the settings for a hidden size and an inner size.
SETTINGS = {
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "paddleocr_vl", "qwen2_5_omni_thinker"], multimodal),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"], multimodal_rope),
    **dict.fromkeys(["deepseek_v3", "deepseek_v32", "glm_moe_dsa"], grouped_routing),
    **dict.fromkeys(["autoformer", "informer", "time_series_transformer"], lambda *_: {"prediction_length": 4}),
    **dict.fromkeys(["glm4_moe_lite", "hy_v3"], lambda *_: {"first_k_dense_replace": 1}),
    "bailing_hybrid": lambda *_: {"num_expert_group": 1},
    "bamba": lambda *widths: {**mamba_heads(*widths), "attn_layer_indices": [1]},
    "chameleon": lambda *_: {"vocabulary_map": {"<image>": 300}},
    "dbrx": lambda width, inner: {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "deepseek_v2": lambda *_: {"n_group": 1, "topk_group": 1},
    "dots1": lambda *_: {"n_shared_experts": 1},
    "emu3": lambda *_: {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}},
    "encoder-decoder": pair("bert", "bert"),
    "ernie4_5_vl_moe": ernie_vision,
    "gemma3": lambda *_: {"mm_tokens_per_image": 4},
    "gemma3n": lambda *widths: {"text_config": gemma3n_text(*widths), "vision_config": SMALL_TIMM},
    "gemma3n_text": gemma3n_text,
    "gemma4": gemma4_towers,
    "glm4_moe": lambda width, inner: {"head_dim": width // 4},
    "glm4v_moe": lambda width, inner: {"text_config": {**multimodal_rope(width, inner, share=0.5), "head_dim": width // 4}},
    "gpt_neo": lambda *_: {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "granitemoehybrid": lambda *widths: {**mamba_heads(*widths), "layer_types": ["mamba", "attention"]},
    "jamba": lambda *_: {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": lambda *_: {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": lambda *_: {"zero_expert_num": 2},
    "mamba2": lambda width, inner: {"num_heads": 8, "head_dim": width // 4, "n_groups": 1},
    "mimo_v2_flash": lambda *_: {"num_key_value_heads": 2},
    "minimax_m2": lambda width, inner: {"rotary_dim": width // 4},
    "molmo2": lambda *_: {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "qwen2_vl": lambda width, inner: {**multimodal(width, inner), "vision_config": {"embed_dim": width}},
    "qwen3_vl_moe": lambda *widths: {"text_config": {**multimodal_rope(*widths), "norm_topk_prob": True}},
    "qwen4_exp": lambda *widths: {"text_config": qwen4_text(*widths)},
    "qwen4_exp_text": qwen4_text,
    "speech-encoder-decoder": pair("wav2vec2", "bert"),
    "swin": lambda width, inner: {"embed_dim": width // 2, "depths": [1, 1], "num_heads": [4, 4], "image_size": 56},
    "t5": lambda *_: {"decoder_start_token_id": 0},
    "vision-encoder-decoder": pair("vit", "bert"),
    "zamba2": zamba2,
    "zaya": lambda *_: {"num_experts_per_tok": 1},
}
