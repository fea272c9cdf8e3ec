"""How Megatron Bridge and ms-swift hold an n-gram embedding."""

from reshard.blocks.megatron import MegatronBlock, Support, undivided
from reshard.blocks.ngram import Ngram
from reshard.blocks.parameters import as_named
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Args, Computed, UnlessDefault
from reshard.loaders import SWIFT
from reshard.sharding import Param

_NAMES = {
    "ngram.key": "key_proj.weight",
    "ngram.value": "value_proj.weight",
    "ngram.key_norm": "norm_key.weight",
    "ngram.query_norm": "norm_query.weight",
    "ngram.conv_norm": "norm_conv.weight",
    "ngram.conv": "conv1d.weight",
    "ngram.multipliers": "ple_embedding.layer_multipliers",
    "ngram.sizes": "ple_embedding.ngram_heads_vocab_sizes",
    "ngram.offsets": "ple_embedding.ngram_heads_offsets",
    "ngram.table": "ple_embedding.ngram_embedding.weight",
}
_LAYERS = "ple_layer_ids"  # counted from 1


class MegatronNgram(MegatronBlock[Ngram]):
    SETTINGS = (
        UnlessDefault("ple_embed_dim", "ngram.width"),
        UnlessDefault("ple_conv_kernel_size", "ngram.taps"),
        UnlessDefault("ple_ngram_size", "ngram.order"),
        UnlessDefault("ple_heads_per_ngram", "ngram.heads_each"),
        UnlessDefault("ple_ngram_vocab_size_base", "ngram.least_rows"),
        UnlessDefault("ple_ngram_vocab_divisible_by", "ngram.multiple"),
        UnlessDefault("ple_seed", "ngram.seed"),
        UnlessDefault("ple_eos_token_id", "ngram.end_token"),
        Computed(_LAYERS, "ngram.layers"),
    )
    SUPPORT = Support(local_spec=False, stacked=False)

    def params(self) -> list[Param]:
        if self.loader == SWIFT:
            return as_named(self.block, _NAMES, "ple.", stateful=("key", "value"), cut=("table",))
        return as_named(self.block, _NAMES, "per_layer_embedding.", cut=("table",))

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"rows of the n-gram table": self.block.rows})

    def computed_args(self) -> Args:
        return {_LAYERS: [layer + 1 for layer in self.block.layers]}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return bool(saved.raw(_LAYERS))

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if cls.chosen_by(saved):
            yield "ngram.layers", tuple(layer - 1 for layer in saved.integers(_LAYERS))


MEGATRON = MegatronNgram
