"""The architectures of large models, for planning without weights."""

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
NAMES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)


def _model(model_type, *sizes, **more):
    return {"model_type": model_type, "torch_dtype": "bfloat16", **dict(zip(NAMES, sizes, strict=True)), **more}


_LATENT = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "quantization_config": FP8,
}
_WIDE = {"head_dim": 128, "moe_intermediate_size": 1536, "num_experts_per_tok": 8}
_KIMI = {
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}
_GLM = {"n_routed_experts": 160, "first_k_dense_replace": 3, "attention_bias": True, "use_qk_norm": True}
_OSS = {"num_local_experts": 128, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}}
_NEXT = {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_MAVERICK = {"num_local_experts": 128, "intermediate_size_mlp": 16384, "interleave_moe_layer_step": 2}
PRESETS = {
    "deepseek-v3": _model("deepseek_v3", 61, 7168, 128, 128, 18432, 129280, n_routed_experts=256, **_LATENT),
    "kimi-k2": _model("kimi_k2", 61, 7168, 64, 64, 18432, 163840, **_KIMI, **_LATENT),
    "qwen3-235b": _model("qwen3_moe", 94, 4096, 64, 4, 12288, 151936, num_experts=128, norm_topk_prob=True, **_WIDE),
    "glm-4.5": _model("glm4_moe", 92, 5120, 96, 8, 12288, 151552, **_GLM, **_WIDE),
    "gpt-oss-120b": _model("gpt_oss", 36, 2880, 64, 8, 2880, 201088, **_OSS),
    "mixtral-8x22b": _model("mixtral", 56, 6144, 48, 8, 16384, 32000, num_local_experts=8, num_experts_per_tok=2),
    "qwen3-next-80b": _model("qwen3_next", 48, 2048, 16, 2, 5632, 151936, **_NEXT),
    "llama-3.1-405b": _model("llama", 126, 16384, 128, 8, 53248, 128256),
    "llama-4-maverick": {
        "model_type": "llama4",
        "torch_dtype": "bfloat16",
        "text_config": _model("llama4_text", 48, 5120, 40, 8, 8192, 202048, num_experts_per_tok=1, **_MAVERICK),
    },
}
