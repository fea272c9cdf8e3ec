"""Mixtral: Mistral with experts, whose matrices are numbered w1 (gate), w3 (up) and w2 (down)."""

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, names
from reshard.families.family import Family

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    fields=(
        *fields.sizes(max_positions=131072, norm_eps=1e-5),
        fields.heads(kv_heads=8),
        fields.rope(theta=1e6, whole_head=True),
        fields.window(None),
        *fields.uniform_experts(),
    ),
    names={
        **names.DENSE,
        "router": "block_sparse_moe.gate.weight",
        **names.mlp("experts", "block_sparse_moe.experts.{}", gate="w1", up="w3", down="w2"),
    },
    other_names=(names.IN_MEMORY,),
    readings=(engine_keys.without_window(SGLANG),),
)
