"""A model's parameters as nanotron holds them: each layer's from its blocks, and those at both ends."""

from collections.abc import Iterator
from typing import NamedTuple

from reshard.blocks import in_format
from reshard.blocks.moe.nanotron import MERGED
from reshard.model import Arch
from reshard.pieces import Piece, Shape
from reshard.sharding import Param, padded, plain

EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
FINAL_NORM = "model.final_layer_norm.pp_block.weight"
HEAD = "model.lm_head.pp_block.weight"


class ParamSlot(NamedTuple):
    """A parameter at its place in the model."""

    name: str
    param: Param
    logical: str = ""  # the prefix of its logical tensors
    experts: int = 0  # above 0 for a stack of each expert's transpose

    def shard_shape(self, ranks: int) -> Shape:
        if self.experts:
            return (self.experts, *self.param.shape[::-1])
        return self.param.shard_shape(ranks)

    def prefixes(self) -> list[str]:
        """That of its logical tensors, or one for each expert."""
        if not self.experts:
            return [self.logical]
        return [f"{self.logical}experts.{expert}." for expert in range(self.experts)]

    def tensors(self) -> list[str]:
        """The logical tensors that it holds."""
        names = []
        for prefix in self.prefixes():
            names += [prefix + section.strips[0].tensor for section in self.param.sections]
        return names

    def pieces(self, prefix: str, rank: int, ranks: int, offset: int = 0) -> list[Piece]:
        """The pieces of one rank's shard, or of one expert."""
        return self.param.pieces(prefix, self.param.windows(rank, ranks), offset, bool(self.experts))


def blocks(arch: Arch, vocab_rows: int, interleaved: bool) -> Iterator[list[ParamSlot]]:
    """The parameters of each pipeline block: the embedding, the layers, the final norm and the head."""
    yield [vocabulary(EMBEDDING, arch, vocab_rows)]
    files = {block: in_format(type(block), "nanotron") for block in arch.blocks}
    params = {block: file.params(block, interleaved) for block, file in files.items() if file}
    for number, layer in enumerate(arch.stack):
        slots = []
        for block in layer:
            for param in params[block]:
                experts = arch.experts if param.name.startswith(MERGED) else 0
                slots.append(
                    ParamSlot(f"model.decoder.{number}.pp_block.{param.name}", param, f"layers.{number}.", experts)
                )
        yield slots
    yield [ParamSlot(FINAL_NORM, plain(FINAL_NORM, "norm", (arch.hidden,)))]
    yield [] if arch.tied else [vocabulary(HEAD, arch, vocab_rows)]


def vocabulary(name: str, arch: Arch, rows: int) -> ParamSlot:
    tensor = "embed" if name == EMBEDDING or arch.tied else "head"
    return ParamSlot(name, Param(name, (padded(tensor, arch.vocab, rows),), (arch.hidden,), "column"))
