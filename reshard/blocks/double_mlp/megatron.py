"""Megatron Bridge's setting for wider MLPs in the last layers, under which torch_dist has keys by layer."""

from reshard.blocks.double_mlp import DoubleMlp
from reshard.blocks.megatron import MegatronBlock, Support
from reshard.blocks.settings import UnlessDefault
from reshard.sharding import Param


class MegatronDoubleMlp(MegatronBlock[DoubleMlp]):
    SETTINGS = (UnlessDefault("use_double_wide_mlp", "double_mlp.on"),)
    SUPPORT = Support(stacked=False)

    def params(self) -> list[Param]:
        return []


MEGATRON = MegatronDoubleMlp
