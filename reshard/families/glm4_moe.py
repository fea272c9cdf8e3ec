"""GLM-4.5: DeepSeek-V3's experts and MTP, with grouped-query attention that rotates half of each head."""

from reshard.families import fields, hard_coded, names
from reshard.families.deepseek_v3 import SIGMOID_NAMES, SIGMOID_ROUTING
from reshard.families.family import Family
from reshard.loaders import BRIDGE, SLIME, SWIFT, VERL, alike, listing_layers

GLM4_MOE = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=131072, norm_eps=1e-5),
        fields.heads(kv_heads=8),
        fields.rope(fraction=0.5),
        fields.key("qkv_bias", "attention_bias", default=False),
        fields.key("qk_norm", "use_qk_norm", default=False),
        *SIGMOID_ROUTING,
        fields.dense_first(1),
        fields.key("routed_scale", "routed_scaling_factor", default=1.0),
        fields.key("groups", "n_group", default=1),
        fields.key("top_groups", "topk_group", default=1),
    ),
    names=SIGMOID_NAMES,
    other_names=(names.IN_MEMORY,),
    hard_coded={BRIDGE: (hard_coded.ONE_SHARED_EXPERT, hard_coded.UNTIED, hard_coded.NO_SCALING_BUT_YARN)},
    builds=listing_layers(*alike(BRIDGE, SWIFT, SLIME, VERL)),
)
