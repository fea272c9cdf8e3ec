"""Ling and Ring: grouped-query attention in one matrix. Ling 1 routes by softmax, and Ling 2 as GLM-4.5 does."""

import dataclasses

from reshard import gap_names
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.deepseek_v2 import SHARED_NAMES
from reshard.families.deepseek_v3 import SIGMOID_NAMES
from reshard.families.family import Config, Family, Field, HardCoded, Names, Prefixes
from reshard.loaders import BRIDGE, SWIFT, USUAL, Build, alike, listing_layers
from reshard.model import Arch


def _same_rotary_dim(config: Config, known: Config) -> Config:
    """The engines go by rotary_dim, and the model's own code by partial_rotary_factor."""
    rotated = known.get("rope_dim") or int(known["head_dim"] * known.get("rope_fraction", 1))
    if config.get("rotary_dim") not in (None, rotated):
        raise ValueError(f"rotary_dim is {config['rotary_dim']}, but the other keys rotate {rotated} values of a head")
    return {}


def _rotary_dim(arch: Arch) -> int:
    return arch.rope_dim or int(arch.head_dim * arch.rope_fraction)


def _same_shared_width(config: Config, known: Config) -> Config:
    """The engines go by this key, and the model's own code by moe_intermediate_size."""
    if config.get("moe_shared_expert_intermediate_size") not in (None, known["expert_ffn"]):
        raise ValueError("moe_shared_expert_intermediate_size differs from moe_intermediate_size")
    return {}


def _swift_has_the_shared_width(config: Config, arch: Arch) -> bool:
    """ms-swift takes this key for the width of all the shared experts together."""
    return config.get("moe_shared_expert_intermediate_size") in (None, arch.shared_ffn)


SHARED_IN_SWIFT = HardCoded(
    gap_names.N_SHARED_EXPERTS,
    _swift_has_the_shared_width,
    "one shared expert if moe_shared_expert_intermediate_size is set",
)
_EVERY_GENERATION = (
    *fields.keys(experts="num_experts", top_k="num_experts_per_tok", expert_ffn="moe_intermediate_size"),
    Field(_same_rotary_dim, lambda arch: {}),
    Field(_same_shared_width, lambda arch: {}),
    fields.only("use_bias", False),
    fields.only("use_qkv_bias", False),
    *fields.assumed(norm_head=False, norm_softmax=False, use_rmsnorm=True),
    # These are for training, but for the last, which only says how the router's logits are rounded.
    fields.ignored("embedding_dropout", "output_dropout", "mtp_loss_scaling_factor", "router_dtype"),
)
SINCE_LING_2 = (
    *_EVERY_GENERATION,
    fields.shared_experts(1, "num_shared_experts"),
    fields.dense_first(1),
    *fields.keys(groups=("n_group", 8), top_groups=("topk_group", 4), routed_scale=("routed_scaling_factor", 1.0)),
    fields.key("mtp_layers", fields.MTP_KEY, default=0),
    fields.fixed(scoring="sigmoid", score_bias=True),
    # The model's own code takes these for granted, and the engines and ms-swift read them.
    fields.only("score_function", "sigmoid"),
    fields.only("moe_router_enable_expert_bias", True),
    fields.only("norm_topk_prob", True),
    fields.only("use_qk_norm", True),
    *fields.assumed(scoring_func="sigmoid", topk_method="noaux_tc"),
)
ENGINE_KEYS = (
    *engine_keys.needed(score_function="sigmoid", moe_router_enable_expert_bias=True, norm_topk_prob=True),
    # Under transformers 5.27 they do not find partial_rotary_factor, and without this key they rotate the whole head.
    engine_keys.key("rotary_dim", _rotary_dim),
    engine_keys.usual(router_dtype="fp32", embedding_dropout=0.0),
)
NAMES: Names = {
    **SHARED_NAMES,
    **names.fused_qkv("attention.query_key_value.weight"),
    "attn.out": "attention.dense.weight",
    "attn.q_norm": "attention.query_layernorm.weight",
    "attn.k_norm": "attention.key_layernorm.weight",
    "router.score_bias": "mlp.gate.expert_bias",
}
MTP_NAMES: Names = {
    **{name: key for name, key in SIGMOID_NAMES.items() if name.startswith("mtp.")},
    "mtp.norm": "final_layernorm.weight",
}
PREFIXES = (Prefixes(embed="{body}word_embeddings.weight"),)

_LING_1 = Family(
    "bailing_moe",
    "BailingMoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=16384, norm_eps=1e-5),
        fields.heads(),
        fields.rope(whole_head=True),
        *_EVERY_GENERATION,
        fields.shared_experts(0, "num_shared_experts"),
        fields.dense_first(0),
        fields.key("normalise_top_k", "norm_topk_prob", default=True),
        # The model's own code ignores these, and the engines and ms-swift do not.
        *fields.assumed(partial_rotary_factor=1.0, use_qk_norm=False),
    ),
    names=NAMES,
    prefixes=PREFIXES,
    builds=listing_layers(*alike(SWIFT)),
    hard_coded={SWIFT: (SHARED_IN_SWIFT,)},
)
_LING_2 = Family(
    "bailing_moe",
    "BailingMoeV2ForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        fields.heads(kv_heads=4, head_dim=128),
        fields.rope(theta=600000.0),
        *SINCE_LING_2,
        fields.fixed(qk_norm=True),
    ),
    names={**NAMES, **MTP_NAMES},
    prefixes=PREFIXES,
    builds=listing_layers(*alike(BRIDGE, SWIFT)),
    hard_coded={
        BRIDGE: (hard_coded.ONE_SHARED_EXPERT, hard_coded.UNTIED, hard_coded.NO_SCALING_BUT_YARN),
        SWIFT: (SHARED_IN_SWIFT,),
    },
    readings=(*ENGINE_KEYS, *engine_keys.needed(use_rmsnorm=True)),
)
BAILING_MOE = dataclasses.replace(_LING_2, generations={"BailingMoe": _LING_1})

# The releases say bailing_moe. This is Megatron Bridge's name for the same model.
_IN_BRIDGE = "BridgeGPTModelConfig qk_layernorm=True moe_router_pre_softmax=True moe_router_load_balancing_type=none"
BAILING_MOE_V2 = dataclasses.replace(
    _LING_2, model_type="bailing_moe_v2", builds=listing_layers(Build(BRIDGE, saved_as=_IN_BRIDGE), USUAL)
)
