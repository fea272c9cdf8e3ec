"""The rows that Megatron adds to a weight so that --tensor-parallel-num-weight-shards can cut it evenly (GTP).

They follow the rows of each TP rank, are saved with them, and need not be zero.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.blocks.saved_args import SavedArgs
from reshard.containers import dcp
from reshard.errors import InputError
from reshard.formats.megatron.params import EMBEDDING, Param
from reshard.model import matrix

FLAG = "--tensor-parallel-num-weight-shards"
_TILES = (1, 16, 32)  # a shard's rows are a multiple of one of these: in bf16, in FP8 or NVFP4, and in MXFP8


class RowPadding(NamedTuple):
    """The rows of one TP rank."""

    real: int
    saved: int

    def real_rows(self, top: int, count: int) -> range:
        """The weight's own rows among these saved ones. They come first."""
        rank, start = divmod(top, self.saved)
        if start + count > self.saved:
            raise InputError(f"A chunk that {FLAG} has padded lies across two ranks. Use another save.")
        return range(rank * self.real + start, rank * self.real + min(start + count, self.real))


class _RowCut(NamedTuple):
    ranks: int  # TP or ETP
    shards: int  # of each rank's rows

    def padding(self, rows: int, saved_rows: int) -> RowPadding | None:
        if rows == saved_rows or self.shards == 1 or rows % self.ranks:
            return None
        real = rows // self.ranks
        for tile in _TILES:
            padded = real + -real % (tile * self.shards)
            if padded * self.ranks == saved_rows:
                return RowPadding(real, padded)
        return None


class WeightShards:
    """How a run cut its weights' rows."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        self._saved = SavedArgs(args)
        tp = self._saved.count("tensor_model_parallel_size") or 1
        self._dense = self._cut("", tp)
        self._expert = self._cut("expert_", self._saved.count("expert_tensor_parallel_size") or tp)

    def _cut(self, prefix: str, ranks: int) -> _RowCut:
        by_flag = self._saved.count(f"{prefix}tensor_parallel_num_weight_shards") // ranks
        return _RowCut(ranks, max(by_flag, self._saved.count(f"{prefix}gtp_weight_remat_size"), 1))

    @property
    def in_use(self) -> bool:
        return self._dense.shards > 1 or self._expert.shards > 1

    def padding(self, param: Param, saved_rows: int, is_expert: bool) -> RowPadding | None:
        """None unless that explains the saved rows. Megatron pads no bias, and saves no padded gate and up."""
        if len(param.shape) != 2 or len(param.sections) > 1:
            return None
        cut = self._expert if is_expert else self._dense
        if param.parallel != "column":
            cut = cut._replace(ranks=1)
        return cut.padding(param.shape[0], saved_rows)

    def vocabulary_padding(self, saved_rows: int) -> RowPadding | None:
        """That of the embedding, which may have any number of rows. So only the run's arguments can show it."""
        if self._dense.shards == 1:
            return None
        rows = self._saved.count("padded_vocab_size")
        if not rows:
            vocab = self._saved.count("vocab_size")
            rows = vocab + -vocab % ((self._saved.count("make_vocab_size_divisible_by") or 1) * self._dense.ranks)
        padding = self._dense.padding(rows, saved_rows)
        if padding is None and rows != saved_rows and self._dense.ranks > 1:
            raise _unknown_rows(saved_rows, rows)
        return padding

    def vocabulary_rows(self, saved_rows: int) -> int:
        """The embedding's rows without those."""
        padding = self.vocabulary_padding(saved_rows)
        return padding.real * self._dense.ranks if padding else saved_rows

    def require_known_rows(self, tensors: Mapping[str, dcp.Chunked], vocab: int) -> None:
        """Refuse a save with no record of its layout, if rows that pad its embedding may lie among the tokens.

        Its chunks give that away: TP cuts a row-parallel weight's columns, and the shards cut its rows as well.
        """
        if self._saved.given("tensor_model_parallel_size") or EMBEDDING not in tensors:
            return
        embedding = tensors[EMBEDDING]
        rows = matrix(embedding.shape)[0]
        if rows > vocab and any(_grid_cells(tensor) == len(embedding.chunks) for tensor in tensors.values()):
            raise _unknown_rows(rows, vocab)


def _grid_cells(tensor: dcp.Chunked) -> int | None:
    """The number of chunks in a matrix that is cut both ways. None for any other tensor."""
    if len(tensor.shape) < 2:
        return None
    down = len({chunk.offsets[-2:-1] for chunk in tensor.chunks})
    across = len({chunk.offsets[-1:] for chunk in tensor.chunks})
    return down * across if down > 1 and across > 1 else None


def _unknown_rows(saved_rows: int, vocab: int) -> InputError:
    return InputError(
        f"The embedding has {saved_rows} rows for a vocabulary of {vocab}, and nothing shows which of them "
        f"{FLAG} has added. Load it in the job that wrote it, and export it there."
    )
