from reshard.families import Family, fields, names

ACME_MOE = Family(
    "acme_moe",  # model_type
    "AcmeMoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        fields.heads(),
        fields.rope(),
        fields.fixed(qk_norm=True),
        fields.key("experts", "n_experts"),
        fields.key("top_k", "num_experts_per_tok"),
        fields.key("expert_ffn", "moe_intermediate_size"),
        fields.key("normalise_top_k", "norm_topk_prob", default=False),
        fields.EVERY_LAYER_SPARSE,
    ),
    names={
        **names.DENSE,
        "router": "moe.router.weight",
        **names.mlp("experts", "moe.mlps.{}"),
    },
)
