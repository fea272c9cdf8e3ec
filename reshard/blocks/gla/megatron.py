"""How ms-swift holds gated linear attention."""

import itertools
from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks import attention
from reshard.blocks.gla import Gla
from reshard.blocks.megatron import BlockGap, MegatronBlock, ModuleNames, Support, When, undivided
from reshard.blocks.parameters import as_named, column_weight, row_parallel
from reshard.blocks.saved_args import SavedArgs
from reshard.layout import Layout
from reshard.sharding import Param, Rows, joined

_NAMES = {
    "gla.q_norm": "q_layernorm.weight",
    "gla.k_norm": "k_layernorm.weight",
    "gla.gate": "g_proj.weight",
    "gla.norm": "g_norm.weight",
}


class MegatronGla(MegatronBlock[Gla]):
    MODULES = ModuleNames(input_norm=attention.SEPARATE_NORM, stateful=(attention.CORE_ATTENTION,))
    SUPPORT = Support(local_spec=False, stacked=False)

    def params(self) -> list[Param]:
        block = self.block
        return [
            column_weight("self_attention.linear_qkv", [joined(self._qkv())], block.hidden),
            *row_parallel("self_attention.linear_proj", "gla.out", (block.hidden, block.heads * block.size)),
            *as_named(block, _NAMES, "self_attention.", stateful=("q_norm", "k_norm", "gate"), cut=("gate",)),
        ]

    def _qkv(self) -> Iterator[Rows]:
        """The rows of the fused matrix, head by head."""
        size = self.block.size
        for head, part in itertools.product(range(self.block.heads), "qkv"):
            yield Rows(f"gla.{part}", head * size, size)

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"attention heads": self.block.heads})

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        linear = self.block.layers
        for start, end in itertools.pairwise([*map(int, starts), self.arch.layers]):
            if any((layer in linear) != (layer - start in linear) for layer in range(start, end)):
                return (
                    "ms-swift chooses a layer's attention by its place in its pipeline stage, so it cannot build the "
                    f"stage that starts at layer {start}. Give each stage whole groups of layer_group_size layers."
                )
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        if self.arch.rope_scaling:
            sentence = "rope_scaling is set, and nothing has shown that ms-swift scales both kinds of attention by it."
            yield BlockGap(gap_names.ROPE_SCALING, When.LOADERS_MODEL, sentence)


MEGATRON = MegatronGla
