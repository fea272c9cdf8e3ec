"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention."""

import dataclasses

from reshard.families import engine_keys, fields
from reshard.families.deepseek_v2 import LATENT_ATTENTION
from reshard.families.deepseek_v3 import ROUTING_KEYS
from reshard.families.glm4_moe_lite import GLM4_MOE_LITE, ROUTING
from reshard.loaders import CORE, SWIFT, Build, listing_layers

INDEXER = fields.keys(dsa__index_heads="index_n_heads", dsa__index_dim="index_head_dim", dsa__index_top_k="index_topk")
SPARSE = (
    *LATENT_ATTENTION,
    *INDEXER,
    *ROUTING,
    fields.ignored("layer_types"),  # every layer's is the same, and transformers has renamed it
    fields.sparse_layers(lambda i, config: i >= config.get("first_k_dense_replace", 3)),
    fields.key("routed_scale", "routed_scaling_factor", default=2.5),
)

DEEPSEEK_V32 = dataclasses.replace(
    GLM4_MOE_LITE,
    model_type="deepseek_v32",
    architecture="DeepseekV32ForCausalLM",
    fields=(
        *fields.sizes(max_positions=163840),
        *SPARSE,
        *fields.keys(groups=("n_group", 8), top_groups=("topk_group", 4)),
    ),
    names={
        **GLM4_MOE_LITE.names,
        "indexer.q": "self_attn.indexer.wq_b.weight",
        "indexer.k": "self_attn.indexer.wk.weight",
        "indexer.k_norm": "self_attn.indexer.k_norm.weight",
        "indexer.weighting": "self_attn.indexer.weights_proj.weight",
    },
    builds=listing_layers(Build(SWIFT), Build(CORE)),
    readings=(engine_keys.dense_first(absent=3), *ROUTING_KEYS),
)
