"""A transformers config as megatron-core's own settings. It shares nothing with reshard's translation."""


def transformer_config(c):
    """Keywords for TransformerConfig or MLATransformerConfig."""
    family = c.model_type
    fields = {
        "num_layers": c.num_hidden_layers,
        "hidden_size": c.hidden_size,
        "ffn_hidden_size": c.intermediate_size,
        "num_attention_heads": c.num_attention_heads,
        "num_query_groups": c.num_key_value_heads,
        "kv_channels": getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": c.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": "silu",
        "add_bias_linear": family == "gpt_oss",
        "add_qkv_bias": family.startswith("qwen2") or getattr(c, "attention_bias", False),
        "qk_layernorm": family.startswith(("qwen3", "deepseek")) or getattr(c, "use_qk_norm", False),
        "mtp_num_layers": getattr(c, "num_nextn_predict_layers", 0) or None,
    }
    if getattr(c, "sliding_window", None):
        kinds = getattr(c, "layer_types", None) or ["sliding_attention"] * c.num_hidden_layers
        fields["window_size"] = (c.sliding_window - 1, 0)
        fields["window_attn_skip_freq"] = [kind == "sliding_attention" for kind in kinds]
    if hasattr(c, "num_experts_per_tok"):
        fields |= _experts(c)
    if family.startswith("deepseek"):
        fields |= _latent(c)
    if family == "granitemoe":
        fields["softmax_scale"] = c.attention_multiplier
    if family == "gpt_oss":
        rope = c.rope_parameters
        fields |= {
            "activation_func": "quick_gelu",
            "activation_func_clamp_value": 7.0,
            "glu_linear_offset": 1.0,
            "softmax_type": "learnable",
            "yarn_rotary_scaling_factor": rope["factor"],
            "yarn_correction_range_round_to_int": rope["truncate"],
            "yarn_mscale": 1.0,
            "yarn_mscale_all_dim": 0.0,
            **{f"yarn_{name}": rope[name] for name in ("original_max_position_embeddings", "beta_fast", "beta_slow")},
        }
    return fields


def model_options(c, tp):
    """Keywords for GPTModel."""
    return {
        "vocab_size": c.vocab_size + -c.vocab_size % (128 * tp),
        "max_sequence_length": c.max_position_embeddings,
        "share_embeddings_and_output_weights": c.tie_word_embeddings,
        "position_embedding_type": "yarn" if c.model_type == "gpt_oss" else "rope",
        "rotary_base": c.rope_parameters["rope_theta"],
        "rotary_percent": c.rope_parameters.get("partial_rotary_factor", 1.0),
    }


def parallel_config(tp=1, pp=1, vpp=None, ep=1, etp=None, **placement):
    names = {
        "first_stage_layers": "num_layers_in_first_pipeline_stage",
        "last_stage_layers": "num_layers_in_last_pipeline_stage",
        "count_embedding": "account_for_embedding_in_pipeline_split",
        "count_loss": "account_for_loss_in_pipeline_split",
        "pipeline_layout": "pipeline_model_parallel_layout",
    }
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp or tp,
        **{names[name]: value for name, value in placement.items()},
    }


def _experts(c):
    counts = (getattr(c, name, None) for name in ("n_routed_experts", "num_local_experts", "num_experts"))
    fields = {
        "num_moe_experts": next(filter(None, counts)),
        "moe_router_topk": c.num_experts_per_tok,
        "moe_ffn_hidden_size": getattr(c, "moe_intermediate_size", c.intermediate_size),
        "moe_router_pre_softmax": not getattr(c, "norm_topk_prob", True),
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_load_balancing_type": "none",
    }
    if c.model_type == "qwen2_moe":
        fields["moe_shared_expert_intermediate_size"] = c.shared_expert_intermediate_size
        fields["moe_shared_expert_gate"] = True
    if hasattr(c, "first_k_dense_replace"):
        fields["moe_layer_freq"] = [int(layer >= c.first_k_dense_replace) for layer in range(c.num_hidden_layers)]
        fields["moe_shared_expert_intermediate_size"] = c.n_shared_experts * c.moe_intermediate_size
        fields["moe_router_topk_scaling_factor"] = c.routed_scaling_factor
    if c.model_type in ("deepseek_v3", "glm4_moe"):
        fields |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        fields |= {"moe_router_num_groups": c.n_group, "moe_router_group_topk": c.topk_group}
    return fields


def _latent(c):
    return {
        "multi_latent_attention": True,
        "q_lora_rank": c.q_lora_rank,
        "kv_lora_rank": c.kv_lora_rank,
        "qk_head_dim": c.qk_nope_head_dim,
        "qk_pos_emb_head_dim": c.qk_rope_head_dim,
        "v_head_dim": c.v_head_dim,
        "kv_channels": c.v_head_dim,
        "rope_type": "rope",
        "rotary_base": c.rope_parameters["rope_theta"],
        "rotary_scaling_factor": 1.0,
    }
