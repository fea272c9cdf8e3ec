"""Turn wanted boxes into batches of ranged reads, in the order of the source's bytes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reshard.checkpoint.shards import gathered
from reshard.checkpoint.tensors import Lookup
from reshard.containers.blob import Blob
from reshard.containers.torchzip import ITEM_HEAD
from reshard.dtypes import SIZE
from reshard.model import matrix
from reshard.ops.base import Op
from reshard.pieces import Box, Piece

GAP = 1024  # bridges the header between two zip records, but never a whole item
MAX_SLACK = 8192  # an item with more than this around its elements holds a larger storage


class Want(NamedTuple):
    """A box of what an operation makes."""

    op: Op
    box: Box
    purpose: Any  # for the task that asked


class Input(NamedTuple):
    """A stored piece that a move reads."""

    source: str
    blob: Blob
    piece: Piece

    @property
    def irregular(self) -> bool:
        """Whether it must be read on its own, because its elements are not known to be one run of bytes."""
        if self.blob.strides is not None:
            return True
        return self.blob.item and self.blob.length - self.blob.nbytes > MAX_SLACK


class Range(NamedTuple):
    source: str
    path: str
    start: int
    stop: int
    version: str | None

    @property
    def size(self) -> int:
        return self.stop - self.start

    def is_in_file_of(self, other: "Range") -> bool:
        return self.path == other.path and self.source == other.source


_NOTHING = Range("", "", 0, 0, None)


class Move(NamedTuple):
    want: Want
    inputs: list[Input]


class ReadCost(NamedTuple):
    bytes: int
    requests: int


class Batch(NamedTuple):
    moves: list[Move]
    reads: list[Range]

    def cost(self) -> ReadCost:
        """What it reads. For irregular inputs this is the least that it can be."""
        apart = [span(item) for item in _every_input(self.moves) if item.irregular]
        ranges = self.reads + apart
        return ReadCost(sum(one.size for one in ranges), len(ranges))


def _every_input(moves: list[Move]) -> list[Input]:
    return [item for move in moves for item in move.inputs]


def schedule(wants: Iterable[Want], stored: Lookup, limit: int) -> Iterator[Batch]:
    """Batches that each read about `limit` bytes at most."""
    return batched(moves(wants, stored, limit), limit)


def moves(wants: Iterable[Want], stored: Lookup, limit: int) -> Iterator[Move]:
    """Cut each want into boxes that fit a batch, and find the stored pieces that each is made from."""
    for want in wants:
        for box in _cut(want, stored, limit // 2):
            inputs = _inputs(want.op, box, stored)
            if len(inputs) > 1 and len({item.source for item in inputs}) > 1:
                inputs = [_bounded(item, limit // len(inputs)) for item in inputs]
            yield Move(Want(want.op, box, want.purpose), inputs)


def _inputs(op: Op, box: Box, stored: Lookup) -> list[Input]:
    inputs = []
    for ref, needed in op.needs(box):
        for blob, piece in stored[ref].near(needed):
            if overlap := piece.box.overlap(needed):
                inputs.append(Input(ref.source, blob, piece.part(overlap)))
    return inputs


def _bounded(item: Input, most: int) -> Input:
    """A box is cut to suit one source. Where another spreads it thinly, it is gathered there a slab at a time."""
    source, blob, piece = item
    spread = piece.end - piece.offset
    if blob.item or blob.strides or spread < 4 * piece.box.size or spread * SIZE[blob.dtype] <= most:
        return item
    return Input(source, *gathered(blob, piece))


class _OpenBatch:
    """A batch that is being filled, with moves that come in the order of their first inputs' bytes."""

    def __init__(self) -> None:
        self.moves: list[Move] = []
        self.size = 0
        self._ranges: set[Range] = set()
        self._furthest = _NOTHING  # of the first inputs so far

    def growth(self, first: Range, ranges: set[Range]) -> int:
        """The further bytes that a move would read. Sibling ranks share theirs, and so do a tensor and its scales."""
        added = sum(one.stop - one.start for one in ranges - self._ranges)
        if first.is_in_file_of(self._furthest) and first not in self._ranges:
            added -= max(min(self._furthest.stop, first.stop) - first.start, 0)
        return added

    def add(self, move: Move, first: Range, ranges: set[Range], growth: int) -> None:
        self.moves.append(move)
        self.size += growth
        self._ranges |= ranges
        if first.stop > self._furthest.stop or not first.is_in_file_of(self._furthest):
            self._furthest = first


def batched(moves: Iterable[Move], limit: int) -> Iterator[Batch]:
    """Group moves by where their bytes lie. A small move may take a batch a little past the limit."""
    batch = _OpenBatch()
    for first, move in _in_order_of_bytes(moves):
        ranges = {first} if len(move.inputs) == 1 else {span(item) for item in move.inputs}
        growth = batch.growth(first, ranges)
        if batch.moves and batch.size + growth > limit and growth > limit // 64:
            yield _batch(batch.moves)
            batch = _OpenBatch()
            growth = batch.growth(first, ranges)
        batch.add(move, first, ranges, growth)
        if batch.size > limit + limit // 8:
            yield _batch(batch.moves)
            batch = _OpenBatch()
    if batch.moves:
        yield _batch(batch.moves)


def _in_order_of_bytes(moves: Iterable[Move]) -> list[tuple[Range, Move]]:
    """Each move after the range of its first input."""
    pairs = [(span(move.inputs[0]) if move.inputs else _NOTHING, move) for move in moves]
    return sorted(pairs, key=lambda pair: (pair[0].source, pair[0].path, pair[0].start))


def span(item: Input) -> Range:
    """The bytes that hold an input. An item's elements start somewhere in its slack, so that is read too."""
    blob = item.blob
    size = SIZE[item.blob.dtype]
    start = blob.offset + item.piece.offset * size
    stop = blob.offset + item.piece.end * size
    if blob.item:
        stop += min(blob.length - blob.nbytes, MAX_SLACK)
    return Range(item.source, blob.path, start, stop, blob.version)


def head(item: Input) -> Range:
    """The bytes that hold an item's header, which says where its elements are."""
    blob = item.blob
    slack = max(blob.length - blob.nbytes, 0)
    return Range(item.source, blob.path, blob.offset, blob.offset + min(slack, ITEM_HEAD), blob.version)


def bands(op: Op, box: Box, rows: int) -> Iterator[Box]:
    """The box, cut on a grid of about this many source rows. All who want one tensor get the same cuts."""
    rows = max(op.band_rows(rows), 1)
    for top in range(box.top // rows * rows, box.bottom, rows):
        yield Box(max(top, box.top), min(top + rows, box.bottom), box.left, box.right)


def _cut(want: Want, stored: Lookup, limit: int) -> Iterator[Box]:
    """The want's box, in parts that each read about `limit` bytes at most."""
    if not want.box.size:
        return
    needs = want.op.needs(want.box)
    if not needs:
        yield want.box
        return
    (ref, needed), *others = needs
    tensor = stored[ref]
    # Each element of the first input brings its share of the others. Whole tensors give siblings the same cuts.
    elements = limit * math.prod(tensor.shape) // (tensor.nbytes + sum(stored[other].nbytes for other, _ in others))
    if needed != want.box or want.op.reduces:
        line = max(matrix(tensor.shape)[1], tensor.parts[0].piece.row_step)
        yield from bands(want.op, want.box, elements // line)
        return
    for _, piece in tensor.near(want.box):
        if box := piece.box.overlap(want.box):
            yield from _cut_within_piece(want.op, box, piece, elements)


def _cut_within_piece(op: Op, box: Box, piece: Piece, elements: int) -> Iterator[Box]:
    """Cut along the lines in which the piece is stored, so that each part is one run of bytes."""
    if piece.end - piece.offset <= elements:
        yield box
    elif piece.transposed:
        step = max(elements // piece.column_step, 1)
        for left in range(box.left // step * step, box.right, step):
            yield box._replace(left=max(left, box.left), right=min(left + step, box.right))
    else:
        yield from bands(op, box, elements // piece.row_step)


def _batch(moves: list[Move]) -> Batch:
    """The moves with the ranges to read, of which those that nearly touch are joined."""
    regular = [item for item in _every_input(moves) if not item.irregular]
    wanted_ranges = {span(item) for item in regular} | {head(item) for item in regular if item.blob.item}
    reads: list[Range] = []
    for wanted in sorted(wanted_ranges):
        if not reads or wanted.start > reads[-1].stop + GAP or not wanted.is_in_file_of(reads[-1]):
            reads.append(wanted)
        elif wanted.stop > reads[-1].stop:
            reads[-1] = reads[-1]._replace(stop=wanted.stop)
    return Batch(moves, reads)
