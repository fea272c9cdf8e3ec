"""GLM-5 to 5.3: DeepSeek-V3.2, in which a layer may reuse an earlier layer's choice of tokens."""

import dataclasses

from reshard.families import fields
from reshard.families.deepseek_v32 import DEEPSEEK_V32, SPARSE
from reshard.families.family import Config
from reshard.loaders import BRIDGE, CORE, SWIFT, Build


def _shares(layer: int, config: Config) -> bool:
    if (pattern := config.get("index_topk_pattern")) is not None:
        return pattern[layer : layer + 1] in ("S", ["shared"])
    return bool(max(layer + 1 - config.get("index_skip_topk_offset", 2), 0) % max(config.get("index_topk_freq", 1), 1))


SHARED_INDEXERS = (
    fields.marked_layers("dsa.shared", "shared", _shares, "full", "indexer_types"),
    fields.ignored("index_topk_pattern", "index_skip_topk_offset", "index_topk_freq", "index_share_for_mtp_iteration"),
    fields.only("indexer_rope_interleave", True),
    fields.fixed(dsa__interleaved=True),
)

GLM_MOE_DSA = dataclasses.replace(
    DEEPSEEK_V32,
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    fields=(*fields.sizes(max_positions=202752, norm_eps=1e-5), *SPARSE, *SHARED_INDEXERS),
    builds=(Build(BRIDGE, hybrid=True, saved_as="GLM5ModelConfig"), Build(CORE), Build(SWIFT)),
)
