"""How Megatron Bridge holds Gemma 4's dense layers. It builds them of its own norms, and without Transformer Engine."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reshard.blocks.attention import CORE_ATTENTION
from reshard.blocks.megatron import MegatronBlock, ModuleNames, Support
from reshard.blocks.parameters import as_named
from reshard.blocks.scaled_layer import ScaledDenseLayer
from reshard.blocks.settings import Args
from reshard.layout import Layout
from reshard.sharding import Param

_NORMS = {
    "attn_norm": "input_layernorm.weight",
    "attn_post_norm": "post_self_attn_layernorm.weight",
    "mlp_norm": "pre_mlp_layernorm.weight",
    "mlp_post_norm": "post_mlp_layernorm.weight",
}
# This model's own word for each of these settings.
_WORDS = {
    "rotary_base": "full_attention_rope_base",
    "global_rotary_percent": "full_attention_rope_partial_factor",
    "sliding_rotary_base": "sliding_window_rope_base",
    "global_head_dim": "global_kv_channels",
    "num_global_key_value_heads": "num_global_query_groups",
}


class MegatronScaledDenseLayer(MegatronBlock[ScaledDenseLayer]):
    MODULES = ModuleNames(stateless=(CORE_ATTENTION,))
    SUPPORT = Support(local_spec=False, stacked_unlike=True)

    def params(self) -> list[Param]:
        return as_named(self.block, {"layer_scale": "layer_scalar"})

    def amend(self, params: list[Param]) -> list[Param]:
        return [_with_own_norm(param) for param in params]

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if layout.pp > 1:
            return "Megatron Bridge cannot pipeline Gemma 4's dense layers. Use --pp 1."
        return None

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        if not all(word in args for word in _WORDS.values()):
            return {}
        usual = {name: args[word] for name, word in _WORDS.items()}
        # Its attention has these two, though its settings do not say so.
        usual["qk_layernorm"] = True
        if args.get("softmax_scale") is None:
            usual["softmax_scale"] = 1.0
        marks = args.get("window_attn_skip_freq")
        if isinstance(marks, list):
            usual["window_attn_skip_freq"] = [int(mark) if isinstance(mark, bool) else mark for mark in marks]
        return usual | dict.fromkeys(_WORDS.values())  # as None, they do not count as unknown settings


def _with_own_norm(param: Param) -> Param:
    """Each norm is a module of its own, with no _extra_state."""
    if name := _NORMS.get(param.strips[0].tensor):
        param = param.renamed(name)
    if param.extra_state == "te":
        return dataclasses.replace(param, extra_state="never")
    return param


MEGATRON = MegatronScaledDenseLayer
