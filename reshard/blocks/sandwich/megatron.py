"""How Megatron Bridge holds norms after attention and the MLP. Each of its models has its own place for them."""

from typing import NamedTuple

from reshard.blocks.megatron import MegatronBlock, Support
from reshard.blocks.parameters import as_named
from reshard.blocks.sandwich import Sandwich
from reshard.blocks.settings import UnlessDefault
from reshard.sharding import Param


class PostNorms(NamedTuple):
    after_attention: str
    after_mlp: str
    stateful: tuple[str, ...]  # those that are Transformer Engine's


_IN_PROJECTION = "self_attention.linear_proj.post_layernorm"
_BOTH = ("attn_post_norm", "mlp_post_norm")
_BY_STYLE = {
    "beam": PostNorms("post_self_attn_layernorm", "post_mlp_layernorm", _BOTH),
    "gemma3": PostNorms(_IN_PROJECTION, "mlp.linear_fc2.post_layernorm", _BOTH),
    "gemma4": PostNorms(_IN_PROJECTION, "post_ffn_layernorm", ("attn_post_norm",)),
    "muse": PostNorms("", "mlp_bda.post_norm", ()),
}


class MegatronSandwich(MegatronBlock[Sandwich]):
    SETTINGS = (
        UnlessDefault("post_norm_epsilon", "sandwich.eps"),
        UnlessDefault("residual_gate_temperature", "sandwich.gate_temperature"),
    )
    SUPPORT = Support(local_spec=False)

    def params(self) -> list[Param]:
        modules = _BY_STYLE[self.build.style]
        names = {
            "attn_post_norm": f"{modules.after_attention}.weight",
            "mlp_post_norm": f"{modules.after_mlp}.weight",
            "attn_residual_gate": "self_attn_bda.gate",
            "mlp_residual_gate": "mlp_bda.gate",
        }
        return as_named(self.block, names, stateful=modules.stateful)

    def amend(self, params: list[Param]) -> list[Param]:
        """Muse keeps the norm before attention a module of its own."""
        if self.build.style != "muse" or self.block.name != "attn":
            return params
        input_norm, *others = params
        return [input_norm.renamed(input_norm.local_name, extra_state="te"), *others]


MEGATRON = MegatronSandwich
