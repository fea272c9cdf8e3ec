"""How Megatron Bridge holds sliding and full layers that differ."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from reshard.blocks.megatron import (
    Args,
    MegatronBlock,
)
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.blocks.sliding import Sliding
from reshard.gaps import Gap
from reshard.sharding import Param

_THETA = "sliding_rotary_base"  # ours: Bridge saves a pair as rotary_base
_NARROWER = Gap("window", "Megatron Bridge's sliding window is one token narrower than transformers'.")


class Megatron(MegatronBlock[Sliding]):
    LOCAL_SPEC = False
    SETTINGS: ClassVar = {
        "theta": _THETA,
        "sliding_kv_heads": "swa_num_query_groups",
        "full_kv_heads": "num_global_key_value_heads",
        "full_head_dim": "global_head_dim",
        "full_fraction": "global_rotary_percent",
        "keys_are_values": "attention_k_eq_v",
    }

    def params(self) -> list[Param]:
        return []

    def amend(self, params: list[Param]) -> list[Param]:
        """Where heads differ in size, torch_dist stacks each kind of attention under a name of its own."""
        if not self.block.full_head_dim:
            return params
        module = f"self_attention_{'sliding' if self.block.slides else 'global'}."
        return [dataclasses.replace(p, key=p.name.replace("self_attention.", module)) for p in params]

    def loader_gaps(self) -> list[Gap]:
        return [_NARROWER] if self.block.spare_token else []

    def tolerated(self, saved: SavedArgs) -> list[Gap]:
        if self.block.spare_token and saved.raw("window_size") == (self.arch.window - 2, 0):
            return [_NARROWER]
        return []

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.given(_THETA)

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        yield from super().from_args(saved)
        if cls.chosen_by(saved):
            yield from saved.counts(**{"gqa.value_dim": "v_head_dim"})

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        bases = args.get("rotary_base")
        saved = SavedArgs(args)
        if not isinstance(bases, list | tuple) or len(bases) != 2:
            return {}
        marks = saved.integers("hybrid_attention_pattern")
        if len(runs := saved.integers("interleaved_attn_pattern")) == 2 and sum(runs) > 0:
            marks = [int(n % sum(runs) < runs[0]) for n in range(saved.count("num_layers", MAX_LAYERS))]
        found = {_THETA: bases[0], "rotary_base": bases[1], "window_attn_skip_freq": marks or None}
        if type(args.get("window_size")) is int:
            found["window_size"] = (args["window_size"] - 1, 0)
        if saved.given("full_attn_num_query_groups"):
            found["num_query_groups"] = args["full_attn_num_query_groups"]
        if saved.text("_target_").endswith("Gemma3ModelProvider"):
            found["rotary_seq_len_interpolation_factor"] = args.get("rope_scaling_factor")
        return found | dict.fromkeys(
            ["interleaved_attn_pattern", "hybrid_attention_pattern", "full_attn_num_query_groups"]
        )
