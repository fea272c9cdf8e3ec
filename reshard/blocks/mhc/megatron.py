"""How Megatron holds hyper-connections."""

from collections.abc import Iterator
from typing import ClassVar

from reshard.blocks.megatron import (
    Args,
    MegatronBlock,
    as_named,
)
from reshard.blocks.mhc import Mhc
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.gaps import Gap
from reshard.sharding import Param, joined

_ON = "enable_mhc_connections"
_LEARNED = "mhc_learned_output_contract"
_INSIDE = "mhc_norm_eps_inside_sqrt"


class Megatron(MegatronBlock[Mhc]):
    REGISTERED = ("hyper_connection.alpha", "hyper_connection.bias", "hyper_connection.mapping_proj")
    INNER = "inner_layer."
    LEADS = True
    LOCAL_SPEC = STACKS = IN_GPT = False
    SETTINGS: ClassVar = {
        "streams": "mhc_num_residual_streams",
        "iterations": "mhc_sinkhorn_iterations",
        "learned_merge": _LEARNED,
    }
    ON_BY_DEFAULT = (_LEARNED,)
    KEPT = (_INSIDE,)

    def params(self) -> list[Param]:
        name = self.block.name
        names = {f"{name}.fn": "hyper_connection.mapping_proj.weight", f"{name}.base": "hyper_connection.bias"}
        return as_named(self.block, names) + [
            Param(f"hyper_connection.alpha_{x}", (joined([(f"{name}.scale", row, 1)]),))
            for row, x in enumerate(("pre", "post", "res"))
        ]

    def final_params(self) -> list[Param]:
        return as_named(self.block, {f"merge.{x}": f"decoder.hc_head_{x}" for x in ("fn", "base", "scale")})

    def args(self) -> Args:
        return super().args() | {_ON: True, _LEARNED: self.block.learned_merge, _INSIDE: True}

    def tolerated(self, saved: SavedArgs) -> Iterator[Gap]:
        if saved.flag(_ON) and not saved.flag(_INSIDE):
            yield Gap(
                _INSIDE,
                "The run normalised its streams with epsilon outside the root, and transformers has it inside.",
            )

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.flag(_ON)

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if cls.chosen_by(saved):
            found = {"mhc.learned_merge": True} | dict(super().from_args(saved))
            yield from (found | {"mtp.apart": found["mhc.learned_merge"]}).items()  # as the releases have it
