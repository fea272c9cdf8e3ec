"""The limits that Megatron Bridge gives each layer's MLP."""

from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks.clamps import LayerClamps
from reshard.blocks.megatron import BlockGap, MegatronBlock, When
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Args, Computed
from reshard.sharding import Param

_ROUTED = "swiglu_limits"
_SHARED = "swiglu_limits_shared"


class MegatronClamps(MegatronBlock[LayerClamps]):
    SETTINGS = (Computed(_ROUTED, "clamps.routed"), Computed(_SHARED, "clamps.shared"))

    def params(self) -> list[Param]:
        return []

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        block = self.block
        if not any(block.routed + block.shared):
            return
        sentence = f"{_ROUTED} clamps a gate after its SiLU, but Megatron clamps it before."
        dense = [layer for layer in range(self.arch.layers) if not self.arch.is_moe(layer)]
        if any(block.routed[layer] != block.shared[layer] for layer in dense):
            sentence += f" It also gives a dense MLP the limit in {_ROUTED}, and not that in {_SHARED}."
        yield BlockGap(gap_names.SWIGLU_LIMITS, When.LOADERS_MODEL, sentence)
        yield BlockGap(gap_names.SWIGLU_LIMITS, When.SAVED_RUN, sentence)

    def computed_args(self) -> Args:
        return {_ROUTED: list(self.block.routed), _SHARED: list(self.block.shared)}

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        # Bridge saves the first list for EXAONE too, which has no such block while no layer has a limit.
        has_clamps = _SHARED in saved or any(saved.numbers(_ROUTED))
        if not (has_clamps and saved.layers):
            return
        for setting in cls.SETTINGS:
            limits = saved.numbers(setting.argument) + [0.0] * saved.layers  # a layer past the list's end has none
            yield setting.field, tuple(limits[: saved.layers])


MEGATRON = MegatronClamps
