"""OLMoE: Qwen3-MoE with norms over all heads."""

from reshard.families import fields, names
from reshard.families.family import Family
from reshard.loaders import BRIDGE, SWIFT, Build

OLMOE = Family(
    "olmoe",
    "OlmoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=4096, norm_eps=1e-5),
        fields.heads(),
        fields.rope(whole_head=True),
        *fields.attention_bias(),
        *fields.uniform_experts(),
        fields.key("normalise_top_k", "norm_topk_prob", default=False),
        fields.fixed(qk_norm=True, gqa__wide_norm=True),
        fields.only("clip_qkv", None),
    ),
    names=names.MOE,
    other_names=(names.IN_MEMORY,),
    builds=(Build(BRIDGE, saved_as="olmoe_layer_spec", own_settings="transformer_layer_spec"), Build(SWIFT)),
)
