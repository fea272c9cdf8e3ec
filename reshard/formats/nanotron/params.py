"""How nanotron stores each block: its parameters, what is fused in them, and how TP cuts them."""

from collections.abc import Iterator
from typing import NamedTuple

from reshard.model import Arch, Shape, matrix
from reshard.pieces import PADDING, Box, Piece, Strip, place

ROWS, COLUMNS = 0, 1
EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
FINAL_NORM = "model.final_layer_norm.pp_block.weight"
HEAD = "model.lm_head.pp_block.weight"


class Chunk(NamedTuple):
    """The rows of a parameter that one logical tensor fills. Each rank takes its share of every chunk."""

    tensor: str
    rows: int
    padding: int = 0
    paired: int = 0  # the size of a head, where its two halves' rows alternate for RoPE


class Param(NamedTuple):
    name: str
    chunks: tuple[Chunk, ...]
    columns: Shape  # empty for a vector
    axis: int | None = None  # the one that TP cuts
    experts: int = 0  # above 0 for a stack of each expert's transpose; {} in a chunk's tensor is then its number

    @property
    def shape(self) -> Shape:
        shape = (sum(chunk.rows + chunk.padding for chunk in self.chunks), *self.columns)
        return (self.experts, *shape[::-1]) if self.experts else shape

    def shard_shape(self, ranks: int) -> Shape:
        return tuple(size // ranks if i == self.axis else size for i, size in enumerate(self.shape))

    def tensors(self) -> list[str]:
        return [chunk.tensor.format(expert) for expert in range(self.experts or 1) for chunk in self.chunks]

    def windows(self, rank: int, ranks: int) -> list[tuple[Box, Box]]:
        """What one rank holds: boxes of its shard, each with its place in the whole parameter."""
        rows, columns = matrix(self.shape)
        if self.axis == COLUMNS:
            width = columns // ranks
            return [(Box.whole(rows, width), Box(0, rows, rank * width, (rank + 1) * width))]
        windows, top = [], 0
        for chunk in self.chunks:
            share = (chunk.rows + chunk.padding) // ranks
            first = top * ranks + rank * share
            windows.append((Box(top, top + share, 0, columns), Box(first, first + share, 0, columns)))
            top += share
        return windows

    def pieces(self, rank: int, ranks: int) -> list[Piece]:
        """The pieces of one rank's shard."""
        strips = list(self._strips())
        windows = self.windows(rank, ranks)
        return [piece for local, whole in windows for piece in place(strips, whole, local.top * local.right)]

    def expert_pieces(self, expert: int, offset: int) -> list[Piece]:
        _, columns, rows = self.shape
        strips = (strip._replace(tensor=strip.tensor.format(expert)) for strip in self._strips())
        return place(strips, Box.whole(rows, columns), offset, (1, rows))

    def _strips(self) -> Iterator[Strip]:
        at = 0
        for tensor, rows, padding, paired in self.chunks:
            if paired:
                for head in range(0, rows, paired):
                    yield Strip(tensor, head, paired // 2, at + head, 2)
                    yield Strip(tensor, head + paired // 2, paired // 2, at + head + 1, 2)
            else:
                yield Strip(tensor, 0, rows, at)
            yield Strip(PADDING, 0, padding, at + rows)
            at += rows + padding


def blocks(arch: Arch, vocab_rows: int, interleaved: bool) -> Iterator[list[Param]]:
    """The parameters of each pipeline block: the embedding, the layers, the final norm and the head."""
    yield [vocabulary(EMBEDDING, arch, vocab_rows)]
    for layer in range(arch.layers):
        yield list(_layer(arch, layer, interleaved))
    yield [Param(FINAL_NORM, (Chunk("norm", arch.hidden),), ())]
    yield [] if arch.tied else [vocabulary(HEAD, arch, vocab_rows)]


def vocabulary(name: str, arch: Arch, rows: int) -> Param:
    tensor = "embed" if name == EMBEDDING or arch.tied else "head"
    return Param(name, (Chunk(tensor, arch.vocab, rows - arch.vocab),), (arch.hidden,), ROWS)


def _layer(arch: Arch, layer: int, interleaved: bool) -> Iterator[Param]:
    theirs, ours, hidden = f"model.decoder.{layer}.pp_block.", f"layers.{layer}.", arch.hidden
    queries, keys, paired = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim, arch.head_dim * interleaved

    def qkv(suffix: str) -> tuple[Chunk, ...]:
        q, k, v = (f"{ours}attn.{x}{suffix}" for x in "qkv")
        return Chunk(q, queries, paired=paired), Chunk(k, keys, paired=paired), Chunk(v, keys)

    def gate_up(block: str, width: int) -> tuple[Chunk, ...]:
        return Chunk(f"{ours}{block}.gate", width), Chunk(f"{ours}{block}.up", width)

    def mlp(module: str, block: str, width: int) -> Iterator[Param]:
        yield Param(f"{theirs}{module}.gate_up_proj.weight", gate_up(block, width), (hidden,), ROWS)
        yield Param(f"{theirs}{module}.down_proj.weight", (Chunk(f"{ours}{block}.down", hidden),), (width,), COLUMNS)

    yield Param(f"{theirs}input_layernorm.weight", (Chunk(f"{ours}attn_norm", hidden),), ())
    yield Param(f"{theirs}attn.qkv_proj.weight", qkv(""), (hidden,), ROWS)
    if arch.qkv_bias:
        yield Param(f"{theirs}attn.qkv_proj.bias", qkv(".bias"), (), ROWS)
    yield Param(f"{theirs}attn.o_proj.weight", (Chunk(f"{ours}attn.out", hidden),), (queries,), COLUMNS)
    yield Param(f"{theirs}post_attention_layernorm.weight", (Chunk(f"{ours}mlp_norm", hidden),), ())
    if not arch.is_moe(layer):
        yield from mlp("mlp", "mlp", arch.ffn)
        return
    yield Param(f"{theirs}mlp.router.weight", (Chunk(f"{ours}router", arch.experts),), (hidden,))
    if arch.shared_ffn:
        yield from mlp("mlp.shared_expert", "shared", arch.shared_ffn)
        yield Param(f"{theirs}mlp.shared_expert_gate.weight", (Chunk(f"{ours}shared.weighting", 1),), (hidden,))
    merged, width = f"{theirs}mlp.experts.merged_", arch.expert_ffn
    yield Param(f"{merged}gate_up_proj", gate_up("experts.{}", width), (hidden,), experts=arch.experts)
    yield Param(f"{merged}down_proj", (Chunk(ours + "experts.{}.down", hidden),), (width,), experts=arch.experts)
