"""How Megatron Bridge stores lightning indexers, which it never runs."""

from collections.abc import Iterator

from reshard.blocks.lightning import Lightning
from reshard.blocks.megatron import (
    MegatronBlock,
)
from reshard.blocks.saved_args import SavedArgs
from reshard.gaps import Gap
from reshard.sharding import Param, plain


class Megatron(MegatronBlock[Lightning]):
    LOCAL_SPEC = False

    def params(self) -> list[Param]:
        return []

    def outer_params(self) -> list[Param]:
        return [
            plain(f"lightning_indexers.{layer}.{name.partition('.')[2]}.weight", f"layers.{layer}.{name}", shape)
            for layer in self.block.layers
            for name, shape, *_ in self.block.weights()
        ]

    def loader_gaps(self) -> Iterator[Gap]:
        tokens = self.block.block_size * self.block.top_blocks
        if tokens < self.arch.max_positions:
            yield Gap(
                "lightning",
                f"Megatron Bridge stores the indexers and attends to every token, so it computes this model only up "
                f"to {tokens} tokens.",
            )

    def tolerated(self, saved: SavedArgs) -> Iterator[Gap]:
        return self.loader_gaps()
