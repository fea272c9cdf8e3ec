"""How Megatron Bridge and ms-swift hold gated residual streams."""

from reshard.blocks.base import Block
from reshard.blocks.gated_residual import GatedResidual
from reshard.blocks.megatron import HybridRole, MegatronBlock, Support
from reshard.blocks.parameters import as_named
from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import Always, OnlyValue, UnlessDefault
from reshard.layout import Layout
from reshard.loaders import BRIDGE, SWIFT
from reshard.sharding import Param

_VARIANT = OnlyValue("mhc_variant", value="gated_residual")
_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


def gate_params(block: Block, gate: str, module: str, loader: str) -> list[Param]:
    """The parameters of one of the block's gates, which Megatron holds as this module."""
    names = {f"{gate}.{part}": f"{module}.{name}.weight" for part, name in _PARTS.items()}
    stateful = ("down", "up", "inject") if loader == SWIFT else ()
    return as_named(block, names, stateful=stateful)


class MegatronGatedResidual(MegatronBlock[GatedResidual]):
    SETTINGS = (
        UnlessDefault("mhc_num_residual_streams", "gated_residual.streams"),
        UnlessDefault("mhc_gated_residual_rank", "gated_residual.rank"),
        _VARIANT,
        Always("layernorm_zero_centered_gamma", value=True),
    )
    HYBRID = HybridRole(unpaired=True)
    SUPPORT = Support(local_spec=False, stacked=False)

    def params(self) -> list[Param]:
        if not self.block.name.startswith("attn"):
            module = "mlp_hyper_connection"
        elif self.loader == SWIFT:
            module = "attn_hyper_connection"
        else:
            module = "self_attention_hyper_connection"
        return gate_params(self.block, self.block.name, module, self.loader)

    def final_params(self) -> list[Param]:
        module = "decoder.hyper_connection_mixer" if self.loader == SWIFT else "decoder.final_norm"
        return gate_params(self.block, "merge", module, self.loader)

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if layout.pp > 1 and self.loader == BRIDGE:
            return "Megatron Bridge cannot pipeline gated residual streams. Use --pp 1, or --loader swift."
        return None

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return bool(saved.text(_VARIANT.argument) == _VARIANT.value)


MEGATRON = MegatronGatedResidual
