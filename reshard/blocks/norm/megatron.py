"""How Megatron holds norms."""

from collections.abc import Mapping
from typing import Any

from reshard.blocks.flag_forms import no_flag
from reshard.blocks.megatron import HybridRole, MegatronBlock
from reshard.blocks.norm import Norm
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Args, Computed
from reshard.sharding import Param

_OLD_NAME = "apply_layernorm_1p"  # which the flag has kept
_NEW_NAME = "layernorm_zero_centered_gamma"
_MEANING = "the use of norm weights stored minus one"


class MegatronNorm(MegatronBlock[Norm]):
    SETTINGS = (
        Computed(_OLD_NAME, "norm.zero_centered", _MEANING),
        Computed(_NEW_NAME, "norm.zero_centered", _MEANING, flag=no_flag),
        Computed("normalization", "norm.bias", "the use of LayerNorm"),
    )
    HYBRID = HybridRole(leads=True)

    def params(self) -> list[Param]:
        """None: the block that follows has it as its input norm."""
        return []

    def computed_args(self) -> Args:
        args: Args = {}
        if self.block.zero_centered or self.block.minus_one:
            args[_OLD_NAME] = True
            args[_NEW_NAME] = True
        if self.block.bias:
            args["normalization"] = "LayerNorm"
        return args

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if saved.given("normalization"):
            yield "norm.bias", saved.text("normalization") == "LayerNorm"
        if saved.given(_OLD_NAME) or saved.given(_NEW_NAME):
            yield "norm.zero_centered", saved.flag(_OLD_NAME) or saved.flag(_NEW_NAME)

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        fields = super().provider(args)
        if args.get(_NEW_NAME):
            fields[_NEW_NAME] = True
        return fields


MEGATRON = MegatronNorm
