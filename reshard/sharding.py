"""A framework's parameter: which logical tensors are fused in it, and how TP cuts it."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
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

    def suffixed(self, suffix: str) -> "Section":
        strips = []
        for strip in self.strips:
            if strip.tensor != PADDING:
                strip = strip._replace(tensor=strip.tensor + suffix)
            strips.append(strip)
        return self._replace(strips=tuple(strips))


class Rows(NamedTuple):
    """Neighbouring rows of one logical tensor."""

    tensor: str
    first: int
    size: int


def joined(runs: Iterable[Rows], key_suffix: str = "") -> Section:
    """A section of these runs of rows, one after another."""
    strips = []
    at = 0
    for tensor, first, size in runs:
        strips.append(Strip(tensor, first, size, at))
        at += size
    return Section(at, tuple(strips), key_suffix)


def whole(tensor: str, rows: int, key_suffix: str = "") -> Section:
    return joined([Rows(tensor, 0, rows)], key_suffix)


def padded(tensor: str, rows: int, total: int, rest: str = PADDING) -> Section:
    """A tensor's rows, and then zeros or those of the tensor `rest`."""
    padding = Rows(rest, 0, max(total - rows, 0))
    return Section(total, joined([Rows(tensor, 0, rows), padding]).strips)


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
    scalar: bool = False  # it has no axes, and is laid out as one row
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
        if self.scalar:
            return ()
        return sum(section.rows for section in self.sections), *self.columns

    @functools.cached_property
    def strips(self) -> tuple[Strip, ...]:
        """Those of all its sections, each at its row of the whole parameter."""
        strips = []
        for top, section in self._tops():
            strips += [strip._replace(at=strip.at + top) for strip in section.strips]
        return tuple(strips)

    @functools.cached_property
    def local(self) -> "Param":
        """As Megatron's local spec holds it."""
        parallel = self.local_parallel or self.parallel
        return dataclasses.replace(self, name=self.local_name or self.name, parallel=parallel)

    @functools.cached_property
    def apart(self) -> list["Param"]:
        """The sections that can have keys of their own."""
        key = self.key or self.name
        named = [section for section in self.sections if section.key_suffix]
        return [self.renamed(key + section.key_suffix, sections=(section,)) for section in named]

    @functools.cached_property
    def keyed(self) -> list["Param"]:
        """As torch_dist is written."""
        if self.keys_apart:
            return self.apart
        return [self.renamed(self.key) if self.key else self]

    def renamed(self, name: str, **changes: Any) -> "Param":
        """With one name, under both specs and in both formats."""
        return dataclasses.replace(self, name=name, key="", local_name="", local_key="", **changes)

    def stateful_module(self, te: bool) -> str | None:
        """The name of its module, if that saves an _extra_state under this spec."""
        if self.extra_state == "always" or (self.extra_state == "te" and te):
            return self.name.rpartition(".weight")[0]
        return None

    def suffixed(self, suffix: str) -> "Param":
        """The same layout, for what goes with each logical tensor under this suffix."""
        return dataclasses.replace(self, sections=tuple(section.suffixed(suffix) for section in self.sections))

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
        windows = []
        for top, section in self._tops():
            first = top + rank * section.rows // ranks
            end = top + (rank + 1) * section.rows // ranks
            windows.append(Box(first, end, 0, columns))
        return windows

    @property
    def axis(self) -> int | None:
        """The axis that TP cuts, if any."""
        return {"column": 0, "row": 1}.get(self.parallel)

    def shard_shape(self, ranks: int) -> Shape:
        return tuple(size // ranks if axis == self.axis else size for axis, size in enumerate(self.shape))

    def pieces(self, prefix: str, windows: list[Box], offset: int = 0, transposed: bool = False) -> list[Piece]:
        """The pieces of an array that stacks these windows, for the layer or expert with this logical prefix."""
        return prefixed(prefix, self.geometry(windows, transposed), offset)

    def geometry(self, windows: list[Box], transposed: bool = False) -> list[Piece]:
        """The same with no prefix. Every layer and expert shares the one list."""
        return _geometry(self, tuple(windows), transposed)

    def _tops(self) -> Iterator[tuple[int, Section]]:
        """Each section, after the row at which it starts."""
        top = 0
        for section in self.sections:
            yield top, section
            top += section.rows


def plain(name: str, tensor: str, shape: Shape, parallel: Parallel = "replicated") -> Param:
    """A parameter that is one whole logical tensor."""
    rows, _ = matrix(shape)
    return Param(name, (whole(tensor, rows),), shape[1:], parallel, scalar=not shape)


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
    if param.first_column:
        return [_moved_right(piece, param.first_column) for piece in pieces]
    if param.real_columns is not None:
        return _with_padding_columns(pieces, param.shape, param.real_columns)
    return pieces


def _moved_right(piece: Piece, columns: int) -> Piece:
    box = piece.box._replace(left=piece.box.left + columns, right=piece.box.right + columns)
    return piece._replace(box=box)


def _with_padding_columns(pieces: list[Piece], shape: Shape, real_columns: int) -> list[Piece]:
    """The parts of the pieces that lie in the real columns, and then the rest as padding."""
    height, width = matrix(shape)
    real_box = Box(0, height, 0, real_columns)
    padding_box = Box(0, height, real_columns, width)
    real = []
    padding = []
    for piece in pieces:
        if box := piece.box.overlap(real_box):
            real.append(piece.part(box))
        if box := piece.box.overlap(padding_box):
            padding.append(piece.part(box)._replace(tensor=PADDING))
    return real + padding
