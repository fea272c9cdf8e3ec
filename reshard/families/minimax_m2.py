"""MiniMax-M2 to 2.7: Mixtral's experts with sigmoid routing, and norms over all heads."""

from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Config, Family, Field, InMemory
from reshard.families.mixtral import MIXTRAL
from reshard.loaders import BRIDGE, SWIFT, Build


def _rotary_dim(config: Config, known: Config) -> Config:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    turned = fields.count(config, "rotary_dim", known["head_dim"], known["head_dim"])
    stated = "partial_rotary_factor" in given or "partial_rotary_factor" in config
    return {} if stated else {"rope_fraction": turned / known["head_dim"]}


ROTARY_DIM = engine_keys.key("rotary_dim", lambda arch: int(arch.head_dim * arch.rope_fraction))
ROUTING_AND_NORMS = engine_keys.needed(scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True)

MINIMAX_M2 = Family(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    fields=(
        *fields.sizes(max_positions=196608),
        fields.heads(kv_heads=8, head_dim=128),
        fields.rope(theta=5e6),
        Field(_rotary_dim, lambda arch: {"rotary_dim": int(arch.head_dim * arch.rope_fraction)}),
        *fields.uniform_experts(),
        fields.fixed(qk_norm=True, gqa__wide_norm=True, scoring="sigmoid", score_bias=True),
        *fields.assumed(scoring_func="sigmoid", qk_norm_type="per_layer", use_qk_norm=True, use_routing_bias=True),
        fields.ignored("attn_type_list", "shared_intermediate_size"),  # the tensors prove both
        fields.ignored("use_mtp", "num_mtp_modules", "mtp_transformer_layers"),  # no release has their weights
    ),
    names={**MIXTRAL.names, "router.score_bias": "block_sparse_moe.e_score_correction_bias"},
    in_memory=InMemory({r"\.block_sparse_moe\.": ".mlp."}),
    other_names=(names.IN_MEMORY, names.BIAS_BESIDE),
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=(
        Build(BRIDGE, style="cut norms", saved_as="minimax_m2_layer_spec", own_settings="transformer_layer_spec"),
        Build(SWIFT),
    ),
    readings=(ROTARY_DIM, *ROUTING_AND_NORMS, engine_keys.usual(qk_norm_type="per_layer", num_mtp_modules=0)),
)
