"""The constants that Megatron Bridge's own models have."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks.constants import Constants
from reshard.blocks.megatron import BlockGap, MegatronBlock, When
from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import Args, UnlessDefault
from reshard.sharding import Param

_LOGIT_CAP = "final_logit_softcapping"
_OTHER_LOGIT_CAP = "inkling2_final_logit_softcap"


class MegatronConstants(MegatronBlock[Constants]):
    SETTINGS = (
        UnlessDefault(_LOGIT_CAP, "constants.logit_cap"),
        UnlessDefault("output_multiplier", "constants.logit_scale"),
        UnlessDefault("attention_value_scale", "constants.value_scale"),
        UnlessDefault("inkling2_mlp_gate_softcap", "constants.gate_cap", "mlp_gate_softcap"),
        UnlessDefault("inkling2_mlp_up_softcap", "constants.up_cap", "mlp_up_softcap"),
        UnlessDefault("inkling2_unpadded_vocab_size", "constants.scored_tokens", "unpadded_vocab_size"),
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

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        if _OTHER_LOGIT_CAP not in args:
            return {}
        return {_LOGIT_CAP: args[_OTHER_LOGIT_CAP] or 0.0, _OTHER_LOGIT_CAP: None}  # as None, it is no unknown setting


MEGATRON = MegatronConstants
