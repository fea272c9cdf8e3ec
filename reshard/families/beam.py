"""Beam: gated attention, norms on both sides of each block, and full layers that have no RoPE."""

from reshard.families import fields, names
from reshard.families.family import Family, Numbered
from reshard.loaders import BRIDGE, Build

_OWN = """
    attention_output_gate_bias=True depth_scaled_residual=True ssmax=True post_self_attn_layernorm=True
    post_mlp_layernorm=True expert_weight_format=bf16 moe_router_fp32_params
"""

BEAM = Family(
    "beam",
    "BeamForCausalLM",
    fields=(
        *fields.sizes(max_positions=8192),
        fields.heads(kv_heads=8, head_dim=128),
        fields.rope_by_kind(None, {"rope_theta": 10000.0}),
        fields.window(512, layers=lambda i, config: (i + 1) % 6 > 0 and i + 1 < config["num_hidden_layers"]),
        fields.derived(
            "gqa.no_rope", lambda known: tuple(sorted({*range(known["layers"])} - {*known["window_layers"]}))
        ),
        *fields.keys(experts="num_experts", top_k="num_experts_per_tok", expert_ffn="moe_intermediate_size"),
        *fields.keys(normalise_top_k=("norm_topk_prob", True), routed_scale=("routed_scaling_factor", 2.5)),
        *fields.keys(groups=("n_group", 8), top_groups=("topk_group", 4)),
        fields.cap(30.0),
        fields.sparse_layers(lambda i, _: i >= 3),
        fields.fixed(qk_norm=True, scoring="sigmoid", score_bias=True, sandwich__norms=("attn", "mlp")),
        fields.fixed(gqa__output_gate=True, gqa__gate_apart=True, gqa__gate_bias=True),
    ),
    names={
        **names.MOE,
        **names.SANDWICH,
        "attn.gate": "self_attn.gate_proj.weight",
        "attn.gate_bias": "self_attn.gate_bias",
        **names.BIAS_INSIDE,
    },
    other_names=(names.IN_MEMORY,),
    builds=(Build(BRIDGE, hybrid=True, style="beam", saved_as="BeamModelConfig", own_settings=_OWN),),
    numbered=Numbered(lambda arch: arch.layers, "a layer's residuals are scaled by its depth"),
)
