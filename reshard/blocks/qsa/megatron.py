"""How Megatron Bridge and ms-swift hold Qwen's indexer."""

import dataclasses

from reshard.blocks.megatron import MegatronBlock, ModuleNames, Support
from reshard.blocks.parameters import as_named
from reshard.blocks.qsa import Qsa
from reshard.blocks.settings import OnlyValue, UnlessDefault
from reshard.loaders import SWIFT
from reshard.sharding import Param

_NAMES = {
    "indexer.qk": "index_qk_proj.weight",
    "indexer.q_norm": "q_layernorm.weight",
    "indexer.k_norm": "k_layernorm.weight",
}
_BRIDGE_ATTENTION = "self_attention.core_attention.dense_core_attention"
_SWIFT_ATTENTION = "self_attention.core_attention.core_attention"


class MegatronQsa(MegatronBlock[Qsa]):
    SETTINGS = (
        UnlessDefault("qsa_indexer_n_heads", "qsa.index_heads"),
        UnlessDefault("qsa_indexer_head_dim", "qsa.index_dim"),
        UnlessDefault("qsa_indexer_budget", "qsa.budget"),
        UnlessDefault("qsa_indexer_compress_ratio", "qsa.ratio"),
        OnlyValue("qsa_indexer_kv_heads", value=1),
    )
    MODULES = ModuleNames(stateful=(_BRIDGE_ATTENTION,))
    SUPPORT = Support(local_spec=False, stacked=False)

    def params(self) -> list[Param]:
        params = as_named(self.block, _NAMES, "self_attention.indexer.", stateful=("qk", "q_norm", "k_norm"))
        projection, *norms = params
        inner_attention = _SWIFT_ATTENTION if self.loader == SWIFT else _BRIDGE_ATTENTION
        return [dataclasses.replace(projection, neighbours=(inner_attention,)), *norms]


MEGATRON = MegatronQsa
