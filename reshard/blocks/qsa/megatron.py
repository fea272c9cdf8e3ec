"""How Megatron Bridge and ms-swift hold Qwen's indexer."""

import dataclasses
from typing import ClassVar

from reshard.blocks.megatron import (
    MegatronBlock,
    as_named,
)
from reshard.blocks.qsa import Qsa
from reshard.loaders import SWIFT
from reshard.sharding import Param

_NAMES = {"indexer.qk": "index_qk_proj", "indexer.q_norm": "q_layernorm", "indexer.k_norm": "k_layernorm"}


class Megatron(MegatronBlock[Qsa]):
    LOCAL_SPEC = STACKS = False
    STATEFUL = ("self_attention.core_attention.dense_core_attention",)
    SETTINGS: ClassVar = {
        "index_heads": "qsa_indexer_n_heads",
        "index_dim": "qsa_indexer_head_dim",
        "budget": "qsa_indexer_budget",
        "ratio": "qsa_indexer_compress_ratio",
    }
    REQUIRED: ClassVar = {"qsa_indexer_kv_heads": 1}

    def params(self) -> list[Param]:
        names = {ours: f"self_attention.indexer.{theirs}.weight" for ours, theirs in _NAMES.items()}
        first, *norms = as_named(self.block, names, stateful="qk q_norm k_norm")
        inner = ("self_attention.core_attention.core_attention",) if self.loader == SWIFT else self.STATEFUL
        return [dataclasses.replace(first, neighbours=inner), *norms]
