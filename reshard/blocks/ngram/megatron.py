"""How Megatron Bridge and ms-swift hold an n-gram embedding."""

from typing import ClassVar

from reshard.blocks.megatron import (
    Args,
    MegatronBlock,
    as_named,
)
from reshard.blocks.ngram import Ngram
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.loaders import SWIFT
from reshard.sharding import Param

_NAMES = {
    "ngram.key": "key_proj.weight",
    "ngram.value": "value_proj.weight",
    **{f"ngram.{x}_norm": f"norm_{x}.weight" for x in ("key", "query", "conv")},
    "ngram.conv": "conv1d.weight",
    "ngram.multipliers": "ple_embedding.layer_multipliers",
    "ngram.sizes": "ple_embedding.ngram_heads_vocab_sizes",
    "ngram.offsets": "ple_embedding.ngram_heads_offsets",
    "ngram.table": "ple_embedding.ngram_embedding.weight",
}
_LAYERS = "ple_layer_ids"  # counted from 1


class Megatron(MegatronBlock[Ngram]):
    LOCAL_SPEC = STACKS = False
    SETTINGS: ClassVar = {
        "width": "ple_embed_dim",
        "taps": "ple_conv_kernel_size",
        "order": "ple_ngram_size",
        "heads_each": "ple_heads_per_ngram",
        "least_rows": "ple_ngram_vocab_size_base",
        "multiple": "ple_ngram_vocab_divisible_by",
        "seed": "ple_seed",
        "end_token": "ple_eos_token_id",
    }
    NAMES: ClassVar = {"ngram.layers": (_LAYERS, _LAYERS)}

    def params(self) -> list[Param]:
        block = self.block
        module = "ple." if self.loader == SWIFT else "per_layer_embedding."
        names = {ours: module + theirs for ours, theirs in _NAMES.items()}
        return as_named(block, names, stateful="key value" * (self.loader == SWIFT), cut="table")

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"rows of the n-gram table": self.block.rows}

    def args(self) -> Args:
        return super().args() | {_LAYERS: [layer + 1 for layer in self.block.layers]}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return bool(saved.raw(_LAYERS))

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if cls.chosen_by(saved):
            yield from super().from_args(saved)
            yield "ngram.layers", tuple(layer - 1 for layer in saved.integers(_LAYERS))
