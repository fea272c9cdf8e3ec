"""Where each logical tensor's factors lie in PEFT's lora_A and lora_B."""

from collections.abc import Iterator
from typing import NamedTuple

from reshard.checkpoint.adapter import band_of
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.shards import gathered
from reshard.checkpoint.tensors import LORA_A, LORA_B
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array
from reshard.errors import InputError
from reshard.formats.hf.entry import Entry
from reshard.pieces import Box, Piece, Shape


class _FactorSteps(NamedTuple):
    """The elements between neighbours along each axis of a stored factor."""

    expert: int
    rank: int
    width: int


class Factor(NamedTuple):
    """lora_A is [experts, rank, width] and lora_B [width, rank, experts], each stored as a matrix.

    A's width is usually the weight's inputs, and B's its outputs. Where the two are flipped, it is the other way round.
    """

    key: str
    array: Array
    entry: Entry  # of the weight
    letter: str
    rank: int

    @property
    def rows(self) -> range | None:
        """Those of the logical tensor, where its module holds only some."""
        entry = self.entry
        return range(entry.top, entry.top + entry.shape[0]) if entry.split else None

    @property
    def names(self) -> list[str]:
        """The names of the tensors that it changes, or of their bands of rows."""
        rows = self.rows
        return [band_of(name, rows) if rows else name for name in self.entry.tensors]

    def gives_b(self, flipped: bool) -> bool:
        """Whether its width is the weight's outputs."""
        return (self.letter == "B") != flipped

    def shape(self, flipped: bool) -> Shape:
        members = self.entry.members
        _, columns = self.entry.shape
        width = sum(self.entry.part_rows) if self.gives_b(flipped) else columns
        ranks = len(members) * self.rank
        return (ranks, width) if self.letter == "A" else (width, ranks)

    def add_to(self, inventory: Inventory, flipped: bool) -> None:
        inventory.check_shape(self.key, self.array.shape, self.shape(flipped))
        array = self.array
        for piece in self._pieces(flipped):
            if self.entry.is_stacked and self.letter == "B" and isinstance(array, Blob) and not array.strides:
                blob, dense = gathered(array, piece)  # an expert's values are spread over the whole array
                inventory.add(self.key, blob, [dense])
            else:
                inventory.add_array(self.key, array, [piece])

    def _pieces(self, flipped: bool) -> Iterator[Piece]:
        _, columns = self.entry.shape
        if self.rows:
            yield from self._pieces_of_a_band()
            return
        steps = self._steps()
        first_rows, row_step = self.entry.spacing_of_parts()
        for expert, names in enumerate(self.entry.members):
            start = expert * steps.expert
            for name, rows, first_row in zip(names, self.entry.part_rows, first_rows, strict=True):
                if self.gives_b(flipped):
                    offset = start + first_row * steps.width
                    yield Piece(name + LORA_B, Box.whole(rows, self.rank), offset, row_step * steps.width, steps.rank)
                else:
                    yield Piece(name + LORA_A, Box.whole(self.rank, columns), start, steps.rank, steps.width)

    def _pieces_of_a_band(self) -> list[Piece]:
        (name,) = self.names
        rows, columns = self.entry.shape
        if self.letter == "A":
            return [Piece(name + LORA_A, Box.whole(self.rank, columns), 0, columns, 1)]
        # B's rows are in the order of the module's own.
        return self.entry._replace(members=[(name + LORA_B,)], shape=(rows, self.rank), top=0).pieces(0)

    def _steps(self) -> _FactorSteps:
        line = self.array.shape[1]
        if self.letter == "A":
            return _FactorSteps(expert=self.rank * line, rank=line, width=1)
        return _FactorSteps(expert=1, rank=len(self.entry.members), width=line)


def experts_flipped(factors: list[Factor], where: str) -> bool:
    """Which way round the factors of fused experts are depends on PEFT's release and on the family. Shapes show it."""
    stacked = [factor for factor in factors if factor.entry.is_stacked]
    if not stacked:
        return False
    fit_upright = all(factor.array.shape == factor.shape(flipped=False) for factor in stacked)
    fit_flipped = all(factor.array.shape == factor.shape(flipped=True) for factor in stacked)
    if fit_upright and fit_flipped:
        raise InputError(
            f"{where} adapts only square matrices of the experts, so nothing shows which way round its factors are. "
            "Merge it with the release of PEFT that trained it."
        )
    return fit_flipped
