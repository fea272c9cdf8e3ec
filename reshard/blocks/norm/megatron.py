"""How Megatron holds norms."""

from collections.abc import Mapping
from typing import Any, ClassVar

from reshard.blocks.megatron import Args, MegatronBlock
from reshard.blocks.norm import Norm
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.sharding import Param

_OLD, _NEW = "apply_layernorm_1p", "layernorm_zero_centered_gamma"  # the flag has kept the old name


class Megatron(MegatronBlock[Norm]):
    NAMES: ClassVar = {
        "norm.zero_centered": ("the use of norm weights stored minus one", f"{_OLD} or {_NEW}"),
        "norm.bias": ("the use of LayerNorm", "normalization"),
    }
    LEADS = True
    NO_FLAG = (_NEW,)

    def params(self) -> list[Param]:
        """None: the block that follows has it as its INPUT_NORM."""
        return []

    def args(self) -> Args:
        centred = {_OLD: True, _NEW: True} if self.block.zero_centered or self.block.minus_one else {}
        return centred | ({"normalization": "LayerNorm"} if self.block.bias else {})

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if saved.given("normalization"):
            yield "norm.bias", saved.text("normalization") == "LayerNorm"
        if saved.given(_OLD) or saved.given(_NEW):
            yield "norm.zero_centered", saved.flag(_OLD) or saved.flag(_NEW)

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        return {_NEW: True} if args.get(_NEW) else {}
