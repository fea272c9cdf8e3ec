"""Hunyuan 3: Qwen3's attention, with DeepSeek-V3's experts and MTP under other names."""

from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.deepseek_v3 import SIGMOID_NAMES
from reshard.families.family import Family
from reshard.loaders import BRIDGE, SWIFT, VERL, Build, alike

HY_V3 = Family(
    "hy_v3",
    "HYV3ForCausalLM",
    fields=(
        *fields.sizes(max_positions=131072, norm_eps=1e-5),
        fields.heads(kv_heads=8, head_dim=128),
        fields.rope(theta=11158840.0, whole_head=True),
        *fields.attention_bias(),
        *fields.keys(experts="num_experts", top_k="num_experts_per_tok", expert_ffn="moe_intermediate_size"),
        *fields.keys(routed_scale=("router_scaling_factor", 2.826), mtp_layers=(fields.MTP_KEY, 0)),
        fields.shared_experts(1, "num_shared_experts"),
        fields.sparse_layers(lambda i, _: i > 0),
        fields.fixed(qk_norm=True, scoring="sigmoid", score_bias=True),
        *fields.assumed(qk_norm=True, route_norm=True, moe_router_use_sigmoid=True, moe_router_enable_expert_bias=True),
        fields.ignored("first_k_dense_replace", "enable_moe_fp32_combine", "expert_hidden_dim"),
    ),
    names={
        **names.MOE,
        **names.mlp("shared", "mlp.shared_mlp"),
        **{name: key for name, key in SIGMOID_NAMES.items() if name.startswith("mtp.")},
        "mtp.norm": "final_layernorm.weight",
        "router": "mlp.router.gate.weight",
        "router.score_bias": "mlp.expert_bias",
    },
    other_names=(
        {**names.IN_MEMORY, **names.mlp("shared", "mlp.shared_experts"), **names.BIAS_BESIDE},
        {"mtp.norm": "shared_head.norm.weight"},
    ),
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=(Build(BRIDGE, saved_as="BridgeGPTModelConfig moe_router_num_groups=None"), *alike(SWIFT, VERL)),
    readings=(
        engine_keys.dense_first(),
        engine_keys.key("expert_hidden_dim", lambda arch: arch.expert_ffn),
        *engine_keys.needed(qk_norm=True, route_norm=True),
    ),
)
