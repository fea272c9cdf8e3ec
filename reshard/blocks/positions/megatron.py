"""How Megatron holds learned positions."""

from reshard.blocks.megatron import MegatronBlock
from reshard.blocks.parameters import as_named
from reshard.blocks.positions import Positions
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Computed
from reshard.sharding import Param


class MegatronPositions(MegatronBlock[Positions]):
    SETTINGS = (Computed("position_embedding_type", "positions.rows", "the number of learned positions"),)

    def params(self) -> list[Param]:
        return []

    def first_params(self) -> list[Param]:
        return as_named(self.block, {"positions": "embedding.position_embeddings.weight"})

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        learned = saved.text("position_embedding_type") == "learned_absolute"
        return learned and not saved.flag("use_rotary_position_embeddings")

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        if rows := saved.count("max_position_embeddings"):
            yield "positions.rows", rows


MEGATRON = MegatronPositions
