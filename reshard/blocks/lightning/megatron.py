"""How Megatron Bridge stores lightning indexers, which it never runs."""

from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks.lightning import Lightning
from reshard.blocks.megatron import BlockGap, MegatronBlock, Support, When
from reshard.blocks.saved_args import SavedArgs
from reshard.sharding import Param, plain


class MegatronLightning(MegatronBlock[Lightning]):
    SUPPORT = Support(local_spec=False)

    def params(self) -> list[Param]:
        return []

    def outer_params(self) -> list[Param]:
        params = []
        for layer in self.block.layers:
            for weight in self.block.weights():
                module = weight.name.removeprefix("indexer.")
                key = f"lightning_indexers.{layer}.{module}.weight"
                params.append(plain(key, f"layers.{layer}.{weight.name}", weight.shape))
        return params

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        tokens = self.block.block_size * self.block.top_blocks
        if tokens >= self.arch.max_positions:
            return
        sentence = (
            "Megatron Bridge stores the indexers and attends to every token, so it computes this model only up "
            f"to {tokens} tokens."
        )
        yield BlockGap(gap_names.LIGHTNING, When.LOADERS_MODEL, sentence)
        yield BlockGap(gap_names.LIGHTNING, When.SAVED_RUN, sentence)


MEGATRON = MegatronLightning
