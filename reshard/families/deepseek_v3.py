"""DeepSeek-V3, R1 and Kimi-K2: DeepSeek-V2 with sigmoid routing, a score bias and MTP layers."""

import dataclasses

from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.deepseek_v2 import LATENT_ATTENTION, LATENT_NAMES, ROUTED_EXPERTS, SHARED_NAMES
from reshard.families.family import Family, Names
from reshard.loaders import BRIDGE, SLIME, SWIFT, VERL, alike, listing_layers

SIGMOID_ROUTING = (
    *ROUTED_EXPERTS,
    fields.shared_experts(1),
    fields.key("normalise_top_k", "norm_topk_prob", default=True),
    fields.fixed(scoring="sigmoid", score_bias=True),
    fields.key("mtp_layers", fields.MTP_KEY, "num_mtp_layers", default=1),
)
ROUTING_KEYS = engine_keys.needed(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
SIGMOID_NAMES: Names = {
    **SHARED_NAMES,
    "router.score_bias": "mlp.gate.e_score_correction_bias",
    "mtp.embed_norm": "enorm.weight",
    "mtp.hidden_norm": "hnorm.weight",
    "mtp.proj": "eh_proj.weight",
    "mtp.norm": "shared_head.norm.weight",
    "embed": "embed_tokens.weight",  # an MTP layer repeats these two
    "head": "shared_head.head.weight",
}

DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    fields=(
        *fields.sizes(max_positions=4096),
        *LATENT_ATTENTION,
        *SIGMOID_ROUTING,
        fields.dense_first(3),
        fields.key("routed_scale", "routed_scaling_factor", default=2.5),
        fields.key("groups", "n_group", default=8),
        fields.key("top_groups", "topk_group", default=4),
        fields.only("scoring_func", "sigmoid"),
        fields.only("topk_method", "noaux_tc"),
        fields.only("rope_interleave", True),
    ),
    names={**SIGMOID_NAMES, **LATENT_NAMES},
    other_names=(names.IN_MEMORY,),
    hard_coded={BRIDGE: (hard_coded.UNTIED,)},
    builds=listing_layers(*alike(BRIDGE, SWIFT, SLIME, VERL)),
    readings=ROUTING_KEYS,
)
KIMI_K2 = dataclasses.replace(DEEPSEEK_V3, model_type="kimi_k2")
