"""A `model.config` that makes any transformers model type tiny, as a user would write it."""

import re

import transformers

from orchestrator.models.config_keys import parts_of

LAYERS = 4
_SIZES = {
    r"hidden_size|d_model|n_embd|emb_dim|dim|embed_dim|embedding_(size|dim)": 32,
    r"word_embed_proj_dim|adapter_(in|out)_dim|adapter_input_size": 32,
    r"(pooler|true|cross_attention|router)_hidden_size|(in|out)put_embedding_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|hidden_dim": 32,
    r"feed_forward_size|lru_width|intra_bottleneck_size|d_latents|prediction_head_size": 32,
    r"(num_|n_|num_(en|de)coder_|(en|de)coder_)(hidden_)?layers?|num_blocks": LAYERS,
    r"(swa_)?(num_|n_|num_(en|de)coder_|(en|de)coder_)?(attention_|key_value_|kv_)?heads?": 2,
    r"linear_num_(key_|value_)?heads|index(er)?_(n|num)_heads|num_query_groups": 2,
    r"(swa_|v_|global_|linear_|linear_key_|linear_value_|index_|indexer_)?head_dim": 16,
    r"d_kv|d_head|dim_head|kv_channels|attention_head_size|.*lora_rank": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|(mamba_d_|ssm_)?state(_size)?": 8,
    r"hidden_size_per_layer_input": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|moe_top_k|top_k_experts": 2,
    r"n_groups?|topk_group": 1,
    r"(mamba_)?chunk_size|num_latents": 16,
    r"(entity|ngram|pronunciation|shape|t2u|unit_hifi_gan|char)_vocab_size(_base)?": 512,
    r"encoder_hash_byte_group_vocab|num_hash_buckets|vocab_size_per_layer_input": 512,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_HEADS = {"head_dim": 16}
_VOCABULARY = {"vocab_size": 400}
_HYBRID = ["linear_attention", "hybrid"] * 2
# What the patterns above cannot know. None leaves a key at its default.
_OWN = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt_global_transformer": {"hidden_size": 64, "head_dim": None},
    "blt_local_decoder": _VOCABULARY | {"hidden_size_global": 64},
    "blt_local_encoder": _VOCABULARY | {"hidden_size_global": 64},
    "blt_patcher": _VOCABULARY,
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {"2": {"num_attention_heads": 2}}},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1] * LAYERS},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA,
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": _HEADS,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "num_hidden_layers": None,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _HYBRID, "attention_head_dim": 32, "mamba_dt_rank": 4},
    "zamba2": {"layers_block_type": _HYBRID},
}


def tiny_settings(model_type):
    try:
        config = transformers.CONFIG_MAPPING[model_type]()
    except Exception:  # The product must say so itself.
        return {}
    return _shrunk(config)


def _shrunk(config):
    stored = config.to_dict()
    settings = {key: _shrunk(part) for key, part in parts_of(config).items()}
    for key, value in stored.items():
        for pattern, size in _SIZES.items():
            if re.fullmatch(pattern, key) and type(value) is int and value > 0:
                settings[key] = min(size, value)
    if "num_key_value_heads" in stored:
        settings["num_key_value_heads"] = settings.get("num_key_value_heads", 2)
    if "qk_rope_head_dim" in stored:  # from which it follows
        settings.pop("head_dim", None)
    settings |= _OWN.get(config.model_type, {})
    return {key: value for key, value in settings.items() if value not in (None, {})}
