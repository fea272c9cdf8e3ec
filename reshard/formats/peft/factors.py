"""Where each logical tensor's factors lie in PEFT's lora_A and lora_B."""

from collections.abc import Iterator
from typing import NamedTuple

from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.shards import gathered
from reshard.checkpoint.tensors import LORA_A, LORA_B
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array
from reshard.errors import InputError
from reshard.formats.hf.keys import Entry
from reshard.pieces import Box, Piece, Shape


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
    def stacked(self) -> bool:
        return len(self.entry.stored_shape) == 3

    def shape(self, flipped: bool) -> Shape:
        members = self.entry.members
        (rows, columns) = self.entry.shape
        width = rows * len(members[0]) if (self.letter == "B") != flipped else columns
        return (len(members) * self.rank, width)[:: 1 if self.letter == "A" else -1]

    def add_to(self, inventory: Inventory, flipped: bool) -> None:
        inventory.check_shape(self.key, self.array.shape, self.shape(flipped))
        blob = self.array
        for piece in self._pieces(flipped):
            if self.stacked and self.letter == "B" and isinstance(blob, Blob) and not blob.strides:
                own, dense = gathered(blob, piece)  # an expert's values are spread over the whole array
                inventory.add(self.key, own, [dense])
            else:
                inventory.add_array(self.key, blob, [piece])

    def _pieces(self, flipped: bool) -> Iterator[Piece]:
        members = self.entry.members
        (rows, columns) = self.entry.shape
        line = self.array.shape[1]
        by_expert, by_rank, by_width = (self.rank * line, line, 1) if self.letter == "A" else (1, len(members), line)
        apart, step = (1, len(members[0])) if self.entry.fused and self.entry.fused.interleaved else (rows, 1)
        for expert, names in enumerate(members):
            for number, name in enumerate(names):
                if (self.letter == "B") != flipped:
                    offset = expert * by_expert + number * apart * by_width
                    yield Piece(name + LORA_B, Box.whole(rows, self.rank), offset, step * by_width, by_rank)
                else:
                    yield Piece(name + LORA_A, Box.whole(self.rank, columns), expert * by_expert, by_rank, by_width)


def experts_flipped(factors: list[Factor], where: str) -> bool:
    """Which way round the factors of fused experts are depends on PEFT's release and on the family. Shapes show it."""
    stacked = [factor for factor in factors if factor.stacked]
    fits = [all(f.array.shape == f.shape(flipped) for f in stacked) for flipped in (False, True)]
    if stacked and all(fits):
        raise InputError(
            f"{where} adapts only square matrices of the experts, so nothing shows which way round its factors are. "
            "Merge it with the release of PEFT that trained it."
        )
    return bool(stacked) and fits[1]
