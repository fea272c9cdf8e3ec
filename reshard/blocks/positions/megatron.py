"""How Megatron holds learned positions."""

from typing import ClassVar

from reshard.blocks.megatron import MegatronBlock, as_named
from reshard.blocks.positions import Positions
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.sharding import Param


class Megatron(MegatronBlock[Positions]):
    NAMES: ClassVar = {"positions.rows": ("the number of learned positions", "position_embedding_type")}

    def params(self) -> list[Param]:
        return []

    def first_params(self) -> list[Param]:
        return as_named(self.block, {"positions": "embedding.position_embeddings.weight"})

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        learned = saved.text("position_embedding_type") == "learned_absolute"
        if learned and not saved.flag("use_rotary_position_embeddings"):
            yield from saved.counts(**{"positions.rows": "max_position_embeddings"})
