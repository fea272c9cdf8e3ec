"""GLM-5 to 5.3: DeepSeek-V3.2, in which a layer may reuse an earlier layer's choice of tokens."""

import dataclasses
import itertools

from reshard.engines import VLLM
from reshard.families import engine_keys, fields
from reshard.families.deepseek_v32 import DEEPSEEK_V32, SPARSE
from reshard.families.family import Config, Reading
from reshard.loaders import BRIDGE, CORE, SWIFT, Build
from reshard.model import Arch


def _shares(layer: int, config: Config) -> bool:
    """Whether a layer reuses an earlier one's choice of tokens."""
    pattern = config.get("index_topk_pattern")
    if pattern is not None:
        return pattern[layer : layer + 1] in ("S", ["shared"])
    past_offset = max(layer + 1 - config.get("index_skip_topk_offset", 2), 0)
    period = max(config.get("index_topk_freq", 1), 1)
    return bool(past_offset % period)


def _periods_hold(config: Config, arch: Arch) -> bool:
    try:
        shared = tuple(layer for layer in range(arch.layers) if _shares(layer, config))
    except TypeError:  # indexer_types outranks these keys, so nothing has checked their types
        return False
    return bool(shared == arch.get("dsa.shared"))


def _periods(config: Config, arch: Arch) -> Config:
    """A period and an offset where those describe the layers, and otherwise a letter for each layer."""
    shared = arch.get("dsa.shared")
    offset = min(shared, default=2)
    next_leader = next(layer for layer in itertools.count(offset) if layer not in shared)
    keys = {"index_topk_freq": next_leader - offset + 1, "index_skip_topk_offset": offset, "index_topk_pattern": None}
    if _periods_hold(keys, arch):
        return keys
    return {"index_topk_pattern": "".join("S" if layer in shared else "F" for layer in range(arch.layers))}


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
    readings=(
        *DEEPSEEK_V32.readings,
        Reading([VLLM], _periods_hold, _periods),
        engine_keys.usually(lambda arch: {"index_share_for_mtp_iteration": True} if arch.get("dsa.shared") else {}),
        engine_keys.usual(moe_router_dtype="float32", rope_interleave=True),
    ),
)
