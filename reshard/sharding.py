"""A framework's parameter: which logical tensors are fused in it, and how TP cuts it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from reshard.dtypes import INTEGERS, PLAIN_FLOATS
from reshard.pieces import PADDING, Box, Piece, Shape, Strip, matrix, place, prefixed

# Megatron's words. A weight is stored [out, in], so column-parallel cuts its rows, and row-parallel its columns.
Parallel = Literal["column", "row", "replicated"]


class Section(NamedTuple):
    """Rows that TP cuts by themselves. A rank holds its share of each section in turn: of the gate, then of up."""

    rows: int
    strips: tuple[Strip, ...]
    key_suffix: str = ""  # where a format stores the section under a key of its own


def joined(runs: Iterable[tuple[str, int, int]], key_suffix: str = "") -> Section:
    """Runs of rows, one after another. Each is a logical tensor, its first row and a count."""
    strips = []
    at = 0
    for tensor, first, rows in runs:
        strips.append(Strip(tensor, first, rows, at))
        at += rows
    return Section(at, tuple(strips), key_suffix)


def whole(tensor: str, rows: int, key_suffix: str = "") -> Section:
    return joined([(tensor, 0, rows)], key_suffix)


def padded(tensor: str, rows: int, total: int) -> Section:
    return Section(total, joined([(tensor, 0, rows), (PADDING, 0, max(total - rows, 0))]).strips)


@dataclasses.dataclass(frozen=True, eq=False)
class Param:
    """A parameter of one layer or one expert, whole. Its strips name logical tensors relative to that."""

    name: str
    sections: tuple[Section, ...]
    columns: Shape = ()  # the shape after the rows
    parallel: Parallel = "replicated"
    encoding: str = ""  # a name in reshard/encodings
    real_columns: int | None = None  # where the rest are padding
    first_column: int = 0  # of its logical tensors, where it holds only some
    integer: bool = False
    # The rest are Megatron's. `name` and `parallel` are those of its Transformer Engine spec.
    key: str = ""  # its name in torch_dist, if that differs
    local_name: str = ""
    local_key: str = ""  # the local spec's name in torch_dist
    local_parallel: Parallel | None = None
    extra_state: Literal["always", "te", "never"] = "never"  # under which specs its module saves one
    keys_apart: bool = False  # torch_dist always stores each section under its own key
    neighbours: tuple[str, ...] = ()  # modules with no parameter, whose _extra_state torch_dist has beside it

    @functools.cached_property
    def shape(self) -> Shape:
        return sum(section.rows for section in self.sections), *self.columns

    @functools.cached_property
    def strips(self) -> tuple[Strip, ...]:
        return tuple(s._replace(at=s.at + top) for top, section in self._tops() for s in section.strips)

    @functools.cached_property
    def local(self) -> "Param":
        """As Megatron's local spec holds it."""
        parallel = self.local_parallel or self.parallel
        return dataclasses.replace(self, name=self.local_name or self.name, parallel=parallel)

    @functools.cached_property
    def apart(self) -> list["Param"]:
        """The sections that can have keys of their own."""
        named = (section for section in self.sections if section.key_suffix)
        return [self.renamed((self.key or self.name) + s.key_suffix, sections=(s,)) for s in named]

    @functools.cached_property
    def keyed(self) -> list["Param"]:
        """As torch_dist is written."""
        return self.apart if self.keys_apart else [self.renamed(self.key) if self.key else self]

    def renamed(self, name: str, **changes: Any) -> "Param":
        """With one name, under both specs and in both formats."""
        return dataclasses.replace(self, name=name, key="", local_name="", local_key="", **changes)

    def stateful_module(self, te: bool) -> str | None:
        return self.name.rpartition(".weight")[0] if self.extra_state in ("always", te and "te") else None

    def suffixed(self, suffix: str) -> "Param":
        """The same layout, for what goes with each logical tensor under this suffix."""
        sections = (
            section._replace(strips=tuple(s._replace(tensor=s.tensor and s.tensor + suffix) for s in section.strips))
            for section in self.sections
        )
        return dataclasses.replace(self, sections=tuple(sections))

    def takes(self, dtype: str) -> bool:
        return dtype in (INTEGERS if self.integer else PLAIN_FLOATS)

    def windows(self, rank: int, ranks: int) -> list[Box]:
        """What one rank holds, in the order that it stacks them."""
        rows, columns = matrix(self.shape)
        if self.parallel == "row":
            return [Box(0, rows, rank * columns // ranks, (rank + 1) * columns // ranks)]
        if self.parallel == "replicated":
            rank = 0
            ranks = 1
        return [
            Box(top + rank * section.rows // ranks, top + (rank + 1) * section.rows // ranks, 0, columns)
            for top, section in self._tops()
        ]

    @property
    def axis(self) -> int | None:
        """The one that TP cuts."""
        return {"column": 0, "row": 1}.get(self.parallel)

    def shard_shape(self, ranks: int) -> Shape:
        return tuple(size // ranks if i == self.axis else size for i, size in enumerate(self.shape))

    def pieces(self, prefix: str, windows: list[Box], offset: int = 0, transposed: bool = False) -> list[Piece]:
        """The pieces of an array that stacks these windows, for the layer or expert with this logical prefix."""
        return prefixed(prefix, self.geometry(windows, transposed), offset)

    def geometry(self, windows: list[Box], transposed: bool = False) -> list[Piece]:
        """The same with no prefix. Every layer and expert shares the one list."""
        return _geometry(self, tuple(windows), transposed)

    def _tops(self) -> Iterable[tuple[int, Section]]:
        return zip(itertools.accumulate((s.rows for s in self.sections), initial=0), self.sections, strict=False)


def plain(name: str, tensor: str, shape: Shape, parallel: Parallel = "replicated") -> Param:
    return Param(name, (whole(tensor, shape[0]),), shape[1:], parallel)


@functools.lru_cache(8192)
def _geometry(param: Param, windows: tuple[Box, ...], transposed: bool) -> list[Piece]:
    rows = sum(window.shape[0] for window in windows)
    columns = windows[0].shape[1]
    steps = (1, rows) if transposed else (columns, 1)
    pieces = []
    row = 0
    for window in windows:
        pieces += place(param.strips, window, row * steps[0], steps)
        row += window.shape[0]
    if left := param.first_column:
        return [p._replace(box=p.box._replace(left=p.box.left + left, right=p.box.right + left)) for p in pieces]
    if param.real_columns is None:
        return pieces
    height, width = matrix(param.shape)
    sides = ((Box(0, height, 0, param.real_columns), None), (Box(0, height, param.real_columns, width), PADDING))
    return [
        piece.part(box)._replace(tensor=piece.tensor if name is None else name)
        for side, name in sides
        for piece in pieces
        if (box := piece.box.overlap(side))
    ]
