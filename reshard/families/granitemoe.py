"""GraniteMoE: experts stored as two arrays a layer, and four multipliers that are not in the weights."""

from reshard.families import fields, names
from reshard.families.family import Family

GRANITEMOE = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=2048),
        fields.heads(),
        fields.rope(whole_head=True),
        *fields.attention_bias(),
        *fields.uniform_experts(),
        fields.key("attention_scale", "attention_multiplier", default=1.0),
        fields.key("embedding_scale", "embedding_multiplier", default=1.0),
        fields.key("residual_scale", "residual_multiplier", default=1.0),
        fields.key("logit_divisor", "logits_scaling", default=1.0),
    ),
    names={
        **names.DENSE,
        "router": "block_sparse_moe.router.layer.weight",
        **names.fused_experts("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    },
    other_names=(
        {
            "router": "block_sparse_moe.router.weight",
            **names.fused_experts("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        },
    ),
)
