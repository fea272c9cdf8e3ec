"""One array of a Hugging Face checkpoint, and where the logical tensors lie in it."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from reshard.families.family import Fused
from reshard.model import Shape, matrix
from reshard.pieces import PADDING, Box, Piece


class Entry(NamedTuple):
    """One array of a checkpoint."""

    key: str
    members: list[tuple[str, ...]]  # logical tensors: a tuple for each expert when fused, else just one
    shape: Shape  # of each of those tensors, or of the first where `heights` differ
    fused: Fused | None = None
    mtp: bool = False
    stored: Shape | None = None  # the array's shape, where that does not follow from the members'
    top: int = 0  # its first row, where it is one of a tensor's parts
    split: bool = False  # it is a module of its own, which transformers has cut from the tensor
    halved_heads: int = 0  # if its rows are this many heads, each with its even rows before its odd ones
    heights: tuple[int, ...] = ()  # the rows of each part, where it fuses the matrices of one block

    @property
    def first_tensor(self) -> str:
        """The logical tensor that stands for the array. The others are of its kind, and are quantised if it is."""
        return self.members[0][0]

    @property
    def tensors(self) -> list[str]:
        """All the logical tensors in the array."""
        return list(itertools.chain.from_iterable(self.members))

    @property
    def is_stacked(self) -> bool:
        """Whether the array has three axes, as fused experts do."""
        return len(self.stored_shape) == 3

    @property
    def part_shapes(self) -> list[Shape]:
        """The shape of each tensor of a member."""
        if self.heights:
            return [(rows, *self.shape[1:]) for rows in self.heights]
        return [self.shape] * len(self.members[0])

    @property
    def part_rows(self) -> list[int]:
        return [matrix(shape)[0] for shape in self.part_shapes]

    @property
    def stored_shape(self) -> Shape:
        if self.stored:
            return self.stored
        if self.heights:
            return (sum(self.heights), *self.shape[1:])
        if not self.fused:
            return self.shape
        rows, *rest = self.shape
        expert = (rows * len(self.fused.parts), *rest)
        if self.fused.transposed:
            expert = expert[::-1]
        return (len(self.members), *expert)

    @property
    def member_size(self) -> int:
        """The elements of one expert, or of the whole array when it is not fused."""
        if self.heights:
            return math.prod(self.stored_shape)
        return math.prod(self.shape) * len(self.members[0])

    @property
    def padding(self) -> list[Piece]:
        """The zeros that follow its tensor, if the array is the longer."""
        if not self.stored or self.fused:
            return []
        size = self.member_size
        zeros = math.prod(self.stored) - size
        return [Piece(PADDING, Box.whole(zeros, 1), size, 1, 1)] if zeros > 0 else []

    def pieces(self, member: int, offset: int = 0) -> list[Piece]:
        """Where one member's logical tensors lie, if the member starts at this element of the array."""
        rows, columns = matrix(self.shape)
        box = Box(self.top, self.top + rows, 0, columns)
        names = self.members[member]
        if self.halved_heads:
            return list(self._row_pairs(names[0], offset))
        if not self.fused:
            return [Piece(names[0], box, offset, columns, 1)]
        row_step = columns
        column_step = 1
        if self.fused.transposed and columns > 1:
            row_step = 1
            column_step = rows * len(names)
        first_rows, rows_apart = self.spacing_of_parts()
        pieces = []
        for name, shape, first_row in zip(names, self.part_shapes, first_rows, strict=True):
            box = Box.whole(*matrix(shape))
            pieces.append(Piece(name, box, offset + first_row * row_step, rows_apart * row_step, column_step))
        return pieces

    def pieces_in_array(self, member: int) -> list[Piece]:
        """Where one member's logical tensors lie in the whole array."""
        return self.pieces(member, member * self.member_size)

    def all_pieces(self) -> list[Piece]:
        pieces = []
        for member in range(len(self.members)):
            pieces += self.pieces_in_array(member)
        return pieces

    def spacing_of_parts(self) -> tuple[list[int], int]:
        """The row of a member at which each part starts, and the step from one row of a part to the next."""
        parts = len(self.members[0])
        if self.fused and self.fused.interleaved:
            return list(range(parts)), parts
        return list(itertools.accumulate(self.part_rows[:-1], initial=0)), 1

    def _row_pairs(self, name: str, offset: int) -> Iterator[Piece]:
        """A piece for each two rows of the tensor, which lie half a head apart in the array."""
        rows, columns = matrix(self.shape)
        half = rows // self.halved_heads // 2
        for head, pair in itertools.product(range(0, rows, 2 * half), range(half)):
            top = self.top + head + 2 * pair
            yield Piece(name, Box(top, top + 2, 0, columns), offset + (head + pair) * columns, half * columns, 1)
