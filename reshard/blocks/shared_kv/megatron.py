"""Megatron Bridge's setting for layers that share keys and values. It holds them as any others."""

from reshard.blocks.megatron import MegatronBlock
from reshard.blocks.settings import UnlessDefault
from reshard.blocks.shared_kv import SharedKv
from reshard.sharding import Param


class MegatronSharedKv(MegatronBlock[SharedKv]):
    SETTINGS = (UnlessDefault("num_kv_shared_layers", "shared_kv.last"),)

    def params(self) -> list[Param]:
        return []


MEGATRON = MegatronSharedKv
