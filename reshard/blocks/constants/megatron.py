"""The constants that Megatron Bridge's own models have."""

from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks.constants import Constants
from reshard.blocks.megatron import BlockGap, MegatronBlock, When
from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import UnlessDefault
from reshard.sharding import Param


class MegatronConstants(MegatronBlock[Constants]):
    SETTINGS = (
        UnlessDefault("final_logit_softcapping", "constants.logit_cap"),
        UnlessDefault("output_multiplier", "constants.logit_scale"),
        UnlessDefault("attention_value_scale", "constants.value_scale"),
    )

    def params(self) -> list[Param]:
        return []

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        block = self.block
        if 0 < block.chunk < self.arch.max_positions:
            yield BlockGap(
                gap_names.ATTENTION_CHUNK_SIZE,
                When.ALWAYS,
                f"attention_chunk_size is {block.chunk}, but Megatron lets a token see earlier chunks too.",
            )
        if 0 < block.heat_after <= self.arch.max_positions:
            yield BlockGap(
                gap_names.ATTN_TEMPERATURE_TUNING,
                When.ALWAYS,
                f"attn_temperature_tuning scales queries from position {block.heat_after}, which Megatron does not.",
            )


MEGATRON = MegatronConstants
