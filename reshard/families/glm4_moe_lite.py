"""GLM-4.7-Flash: DeepSeek-V3 under another name."""

from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.deepseek_v2 import LATENT_ATTENTION, LATENT_NAMES
from reshard.families.deepseek_v3 import SIGMOID_NAMES, SIGMOID_ROUTING
from reshard.families.family import Config, Family, Field, Names
from reshard.loaders import BRIDGE, SLIME, SWIFT, VERL, Build, alike, listing_layers

ROUTING = (
    *SIGMOID_ROUTING,
    *fields.keys(groups=("n_group", 1), top_groups=("topk_group", 1)),
    *fields.assumed(scoring_func="sigmoid", topk_method="noaux_tc", rope_interleave=True, mlp_bias=False),
    fields.ignored("first_k_dense_replace", "moe_router_dtype"),
)
COPIES: Names = {name: SIGMOID_NAMES[name] for name in ("embed", "head")}  # some releases have them in an MTP layer
NAMES: Names = {name: key for name, key in {**SIGMOID_NAMES, **LATENT_NAMES}.items() if name not in COPIES}


def _whole_rope(config: Config, known: Config) -> Config:
    """Unlike DeepSeek's class, this one heeds partial_rotary_factor."""
    part = fields.rope().read(config, known)["rope_fraction"]
    if part != 1:
        raise ValueError(f"partial_rotary_factor is {part}, and latent attention in Megatron rotates all of its part")
    return {}


GLM4_MOE_LITE = Family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    fields=(
        *fields.sizes(max_positions=202752, norm_eps=1e-5),
        *LATENT_ATTENTION,
        Field(_whole_rope, lambda arch: {}),
        *ROUTING,
        fields.sparse_layers(lambda i, _: i > 0),
        fields.key("routed_scale", "routed_scaling_factor", default=1.8),
    ),
    names=NAMES,
    other_names=(names.IN_MEMORY, COPIES),
    loaded_names=(COPIES,),
    follows_headers=True,
    hard_coded={BRIDGE: (hard_coded.UNTIED,)},
    builds=listing_layers(
        Build(BRIDGE, saved_as="MLAModelProvider rope_type=yarn rotary_scaling_factor=1.0 moe_router_num_groups=1"),
        *alike(SWIFT, SLIME, VERL),
    ),
    readings=(
        engine_keys.dense_first(),
        engine_keys.usual(scoring_func="sigmoid", topk_method="noaux_tc", rope_interleave=True),
    ),
)
