"""Tiny transformers models of every family, with weights lively enough to show a wrong mapping."""

import torch
import transformers

BASE = {
    "vocab_size": 301,
    "hidden_size": 24,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": None,
    "q_lora_rank": 20,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
}
ROUTED = {"first_k_dense_replace": 1, "n_shared_experts": 2, "moe_intermediate_size": 16, "routed_scaling_factor": 2.5}
FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 40}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "mixtral": FOUR_EXPERTS,
    "qwen2_moe": {**QWEN_EXPERTS, "shared_expert_intermediate_size": 56, "norm_topk_prob": False},
    "qwen3_moe": {**QWEN_EXPERTS, "norm_topk_prob": True},
    "granitemoe": {
        **FOUR_EXPERTS,
        "head_dim": None,
        "hidden_size": 48,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
    },
    "deepseek_v2": {**LATENT, **ROUTED, "n_routed_experts": 4, "num_experts_per_tok": 2, "topk_method": "greedy"},
    "deepseek_v3": {
        **LATENT,
        **ROUTED,
        "n_routed_experts": 12,
        "num_experts_per_tok": 4,
        "n_group": 3,
        "topk_group": 2,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 0,
    },
    "glm4_moe": {
        **ROUTED,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "attention_bias": True,
        "use_qk_norm": True,
        "num_nextn_predict_layers": 0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0, "partial_rotary_factor": 0.5},
    },
    "gpt_oss": {**FOUR_EXPERTS, "sliding_window": 8, "rope_parameters": None, "max_position_embeddings": 131072},
}
KEEPS_NONE = ("q_lora_rank", "sliding_window")


def build(family, seed=0, **changes):
    """An fp32 model whose values are exact in bf16, the routers' score biases aside. None leaves a field out."""
    fields = {**BASE, **FAMILIES[family], **changes}
    fields = {name: value for name, value in fields.items() if value is not None or name in KEEPS_NONE}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **fields)
    return enliven(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def enliven(model):
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if "e_score" in name:
            tensor.normal_(0, 0.1)
            continue
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 0.5 if tensor.ndim <= 1 else tensor.shape[-1] ** -0.5)
        tensor.copy_(tensor.bfloat16())
    return model.eval()


def save(path, family, seed=0, save_options=None, **changes):
    """Write the model in bf16 with transformers' own writer, and return the path."""
    model = build(family, seed, **changes)
    state = {name: value if "e_score" in name else value.bfloat16() for name, value in model.state_dict().items()}
    model.bfloat16().load_state_dict(state, assign=True)
    model.tie_weights()
    model.save_pretrained(path, **(save_options or {}))
    return path
