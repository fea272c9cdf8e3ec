"""The constants that Megatron Bridge's own models have."""

from collections.abc import Iterator
from typing import ClassVar

from reshard.blocks.constants import Constants
from reshard.blocks.megatron import (
    MegatronBlock,
)
from reshard.gaps import Gap
from reshard.sharding import Param


class Megatron(MegatronBlock[Constants]):
    SETTINGS: ClassVar = {
        "logit_cap": "final_logit_softcapping",
        "logit_scale": "output_multiplier",
        "value_scale": "attention_value_scale",
    }

    def params(self) -> list[Param]:
        return []

    def gaps(self) -> Iterator[Gap]:
        block = self.block
        if 0 < block.chunk < self.arch.max_positions:
            yield Gap(
                "attention_chunk_size",
                f"attention_chunk_size is {block.chunk}, but Megatron lets a token see earlier chunks too.",
            )
        if 0 < block.heat_after <= self.arch.max_positions:
            yield Gap(
                "attn_temperature_tuning",
                f"attn_temperature_tuning scales queries from position {block.heat_after}, which Megatron does not.",
            )
