"""How Megatron Bridge holds norms after attention and the MLP. Each of its models has its own place for them."""

from typing import ClassVar

from reshard.blocks.megatron import (
    MegatronBlock,
    as_named,
)
from reshard.blocks.sandwich import Sandwich
from reshard.sharding import Param

_IN_PROJECTION = "self_attention.linear_proj.post_layernorm"
# By Build.style: the module after attention, the one after the MLP, and which are Transformer Engine's.
_STYLES = {
    "beam": ("post_self_attn_layernorm", "post_mlp_layernorm", "attn_post_norm mlp_post_norm"),
    "gemma3": (_IN_PROJECTION, "mlp.linear_fc2.post_layernorm", "attn_post_norm mlp_post_norm"),
    "gemma4": (_IN_PROJECTION, "post_ffn_layernorm", "attn_post_norm"),
    "muse": ("", "mlp_bda.post_norm", ""),
}


class Megatron(MegatronBlock[Sandwich]):
    LOCAL_SPEC = False
    SETTINGS: ClassVar = {"eps": "post_norm_epsilon", "gate_temperature": "residual_gate_temperature"}

    def params(self) -> list[Param]:
        attention, mlp, stateful = _STYLES[self.build.style]
        names = {"attn_post_norm": f"{attention}.weight", "mlp_post_norm": f"{mlp}.weight"}
        gates = {"attn_residual_gate": "self_attn_bda.gate", "mlp_residual_gate": "mlp_bda.gate"}
        return as_named(self.block, names | gates, stateful)

    def amend(self, params: list[Param]) -> list[Param]:
        """Muse keeps the norm before attention a module of its own."""
        apart = self.build.style == "muse" and self.block.name == "attn"
        return [params[0].renamed(params[0].local_name, extra_state="te"), *params[1:]] if apart else params
