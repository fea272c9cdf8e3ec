"""K-EXAONE: DeepSeek-V3's experts, and sliding windows between full layers that have no RoPE."""

from reshard.families import fields, names
from reshard.families.deepseek_v2 import SHARED_NAMES
from reshard.families.family import Family
from reshard.loaders import BRIDGE, Build

EXAONE_MOE = Family(
    "exaone_moe",
    "ExaoneMoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=2048, norm_eps=1e-5),
        fields.heads(kv_heads=32),
        fields.rope(whole_head=True),
        fields.window(4096, layers=lambda i, config: (i + 1) % config.get("sliding_window_pattern", 4) > 0),
        fields.FULL_LAYERS_LACK_ROPE,
        *fields.keys(experts="num_experts", top_k="num_experts_per_tok", expert_ffn="moe_intermediate_size"),
        *fields.keys(normalise_top_k=("norm_topk_prob", True), routed_scale=("routed_scaling_factor", 2.5)),
        *fields.keys(groups=("n_group", 1), top_groups=("topk_group", 1)),
        fields.shared_experts(1, "num_shared_experts"),
        fields.sparse_layers(lambda i, config: i >= config.get("first_k_dense_replace", 1)),
        fields.fixed(qk_norm=True, scoring="sigmoid", score_bias=True),
        fields.only("scoring_func", "sigmoid"),
        fields.ignored("first_k_dense_replace", "sliding_window_pattern", fields.MTP_KEY),
    ),
    names={**SHARED_NAMES, **names.BIAS_BESIDE},
    other_names=(names.IN_MEMORY, names.BIAS_INSIDE),
    other_mtp=r"mtp\.",
    builds=(
        Build(
            BRIDGE,
            saved_as="ExaoneMoeModelConfig",
            own_settings="transformer_layer_spec layer_types sliding_windows mtp_layer_types mtp_sliding_windows",
        ),
    ),
)
