"""Qwen2-MoE: Qwen2 with experts, and a shared expert that has a gate of its own."""

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, names
from reshard.families.family import Family
from reshard.loaders import SWIFT, alike

QWEN_EXPERTS = (
    fields.key("experts", "num_experts", "num_local_experts"),
    fields.key("top_k", "num_experts_per_tok"),
    fields.key("expert_ffn", "moe_intermediate_size"),
    fields.key("normalise_top_k", "norm_topk_prob", default=False),
    fields.SPARSE_STEP,
)

QWEN2_MOE = Family(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        fields.heads(kv_heads=16),
        fields.rope(whole_head=True),
        fields.window(4096, "use_sliding_window", lambda i, c: i % 2 == 0 and i < c.get("max_window_layers", 28)),
        fields.key("qkv_bias", "qkv_bias", default=True),
        *QWEN_EXPERTS,
        fields.key("shared_ffn", "shared_expert_intermediate_size"),
        fields.fixed(shared_gate=True),
    ),
    names={
        **names.MOE,
        **names.mlp("shared", "mlp.shared_expert"),
        "shared.weighting": "mlp.shared_expert_gate.weight",
    },
    other_names=(names.IN_MEMORY,),
    builds=alike(SWIFT),
    readings=(engine_keys.EVERY_LAYER_SPARSE, engine_keys.without_window(SGLANG)),
)
