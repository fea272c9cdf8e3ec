"""How Megatron Bridge and ms-swift hold gated residual streams."""

from typing import ClassVar

from reshard.blocks.gated_residual import GatedResidual
from reshard.blocks.megatron import (
    Args,
    MegatronBlock,
    as_named,
)
from reshard.blocks.saved_args import SavedArgs
from reshard.layout import Layout
from reshard.loaders import BRIDGE, SWIFT
from reshard.sharding import Param

_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


class Megatron(MegatronBlock[GatedResidual]):
    UNPAIRED = True
    LOCAL_SPEC = STACKS = False
    SETTINGS: ClassVar = {"streams": "mhc_num_residual_streams", "rank": "mhc_gated_residual_rank"}
    REQUIRED: ClassVar = {"mhc_variant": "gated_residual"}

    def params(self) -> list[Param]:
        mixer = "attn" if self.loader == SWIFT else "self_attention"
        return self._params(
            self.block.name, f"{mixer if self.block.name.startswith('attn') else 'mlp'}_hyper_connection"
        )

    def final_params(self) -> list[Param]:
        return self._params("merge", "decoder.hyper_connection_mixer" if self.loader == SWIFT else "decoder.final_norm")

    def _params(self, name: str, module: str) -> list[Param]:
        names = {f"{name}.{ours}": f"{module}.{theirs}.weight" for ours, theirs in _PARTS.items()}
        return as_named(self.block, names, stateful="down up inject" * (self.loader == SWIFT))

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if layout.pp > 1 and self.loader == BRIDGE:
            return "Megatron Bridge cannot pipeline gated residual streams. Use --pp 1, or --loader swift."
        return None

    def args(self) -> Args:
        return super().args() | {"layernorm_zero_centered_gamma": True}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.text("mhc_variant") == "gated_residual"
