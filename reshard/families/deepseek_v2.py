"""DeepSeek-V2: latent attention, dense first layers, shared experts, and softmax routing."""

from reshard.families import engine_keys, fields, names
from reshard.families.family import Config, Family, Field, Names
from reshard.loaders import SWIFT, alike, listing_layers

LATENT_ATTENTION = (
    fields.key("head_dim", "qk_nope_head_dim"),
    fields.key("rope_dim", "qk_rope_head_dim"),
    fields.key("v_dim", "v_head_dim"),
    fields.key("kv_rank", "kv_lora_rank"),
    fields.nullable("q_rank", "q_lora_rank", absent=1536),
    Field(lambda _, known: {"kv_heads": known["heads"]}, lambda arch: {"num_key_value_heads": arch.heads}),
    fields.rope(whole_head=True),
    fields.only("attention_bias", False),
    fields.only("moe_layer_freq", 1),
)
ROUTED_EXPERTS = (
    fields.key("experts", "n_routed_experts", "num_local_experts", "num_experts"),
    fields.key("top_k", "num_experts_per_tok"),
    fields.key("expert_ffn", "moe_intermediate_size"),
)
SHARED_NAMES: Names = {**names.MOE, **names.mlp("shared", "mlp.shared_experts")}
LATENT_NAMES: Names = {
    "attn.q_down": "self_attn.q_a_proj.weight",
    "attn.q_down_norm": "self_attn.q_a_layernorm.weight",
    "attn.q_up": "self_attn.q_b_proj.weight",
    "attn.kv_down": "self_attn.kv_a_proj_with_mqa.weight",
    "attn.kv_down_norm": "self_attn.kv_a_layernorm.weight",
    "attn.kv_up": "self_attn.kv_b_proj.weight",
}
_GROUPED = "group_limited_greedy"


def _ungrouped(config: Config, _: Config) -> Config:
    """The group sizes count only under one method."""
    if config.get("topk_method", "greedy") not in ("greedy", _GROUPED):
        raise ValueError(f"topk_method is {config['topk_method']!r}, which deepseek_v2 does not have")
    return {} if config.get("topk_method") == _GROUPED else {"groups": 1, "top_groups": 1}


DEEPSEEK_V2 = Family(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    fields=(
        *fields.sizes(max_positions=2048),
        *LATENT_ATTENTION,
        *ROUTED_EXPERTS,
        fields.dense_first(0),
        fields.shared_experts(2),
        fields.key("routed_scale", "routed_scaling_factor", default=1.0),
        fields.key("groups", "n_group", default=1),
        fields.key("top_groups", "topk_group", default=1),
        Field(_ungrouped, lambda arch: {"topk_method": _GROUPED if arch.groups > 1 else "greedy"}),
        fields.only("scoring_func", "softmax"),
        fields.only("norm_topk_prob", False),  # transformers ignores true, and DeepSeek's own code does not
        fields.fixed(normalise_top_k=False),
    ),
    names={**SHARED_NAMES, **LATENT_NAMES},
    other_names=(names.IN_MEMORY,),
    builds=listing_layers(*alike(SWIFT)),
    readings=engine_keys.needed(scoring_func="softmax", moe_layer_freq=1),
)
