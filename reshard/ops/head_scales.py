"""The scales of keys and values that were cut into blocks together, one head at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reshard.dtypes import BITS, Values
from reshard.ops.base import Fetch, Need, Op, floats
from reshard.pieces import Box


class HeadBlocks(NamedTuple):
    """How one head's rows, its keys' and then its values', fall into blocks."""

    key_rows: int
    value_rows: int
    block_rows: int

    @property
    def key_blocks(self) -> int:
        """The blocks that hold any key row."""
        return math.ceil(self.key_rows / self.block_rows)

    @property
    def value_blocks(self) -> int:
        """The blocks that hold only value rows."""
        return math.ceil((self.key_rows + self.value_rows) / self.block_rows) - self.key_blocks

    @property
    def step(self) -> int:
        """Each run of this many rows lies within one block."""
        return math.gcd(*self)


@dataclass(frozen=True, slots=True)
class HeadScales(Op):
    """A row of scales for each `head.step` rows of the values' matrix or, with no `of_values`, of the keys'."""

    head: HeadBlocks
    of_keys: Op
    of_values: Op | None
    dtype: str = "fp32"

    def needs(self, box: Box) -> list[Need]:
        return [need for scales, stored in self._stored(box) for need in scales.needs(stored)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        heads = self._heads(box)
        columns = box.shape[1]
        parts = [floats(scales, stored, fetch).reshape(len(heads), -1, columns) for scales, stored in self._stored(box)]
        by_head = np.concatenate(parts, axis=1)
        head, row = np.divmod(np.arange(box.top, box.bottom) * self.head.step, self._rows_per_head)
        if self.of_values:
            row += self.head.key_rows
        chosen: Values = by_head[head - heads.start, row // self.head.block_rows]
        return chosen.view(BITS["fp32"])

    @property
    def _rows_per_head(self) -> int:
        return self.head.value_rows if self.of_values else self.head.key_rows

    def _heads(self, box: Box) -> range:
        steps = self._rows_per_head // self.head.step
        return range(box.top // steps, math.ceil(box.bottom / steps))

    def _stored(self, box: Box) -> list[tuple[Op, Box]]:
        """The stored scales of the heads that the box touches."""
        heads = self._heads(box)
        sides = [(self.of_keys, self.head.key_blocks)]
        if self.of_values:
            sides.append((self.of_values, self.head.value_blocks))
        return [(op, box._replace(top=heads.start * count, bottom=heads.stop * count)) for op, count in sides]
