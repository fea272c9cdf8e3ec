"""Turn wanted boxes into batches of ranged reads, in the order of the source's bytes.

All of this runs for each of a model's pieces, so records are made by `new`, and their fields are taken by position.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reshard.checkpoint.shards import gathered
from reshard.checkpoint.tensors import Lookup, Part
from reshard.containers.blob import Blob
from reshard.containers.torchzip import ITEM_HEAD
from reshard.dtypes import SIZE
from reshard.model import matrix
from reshard.ops.base import Copy, Op
from reshard.pieces import Box, Piece, new

GAP = 1024  # bridges the header between two zip records, but never a whole item
MAX_REQUEST = 20 << 20  # halves a full batch. Smaller requests would meet a store's limit on their number
MAX_SLACK = 8192  # an item with more than this around its elements holds a larger storage


class Want(NamedTuple):
    """A box of what an operation makes."""

    op: Op
    box: Box
    purpose: Any  # for the task that asked


class Range(NamedTuple):
    source: str
    path: str
    start: int
    stop: int
    version: str | None

    @property
    def size(self) -> int:
        return self.stop - self.start

    def requests(self) -> list["Range"]:
        """The equal parts in which it is fetched, side by side."""
        if self.size <= MAX_REQUEST:
            return [self]
        step = math.ceil(self.size / math.ceil(self.size / MAX_REQUEST))
        return [self._replace(start=at, stop=min(at + step, self.stop)) for at in range(self.start, self.stop, step)]


_NOTHING = Range("", "", 0, 0, None)


class Input(NamedTuple):
    """A stored piece that a move reads. `input_of` makes one."""

    source: str
    blob: Blob
    piece: Piece
    span: Range  # the bytes that hold it
    irregular: bool  # it must be read on its own, because its elements are not known to be one run of bytes


def input_of(source: str, blob: Blob, piece: Piece) -> Input:
    """A piece of a blob, with where its bytes are."""
    path, offset, length, dtype, _, strides, item, version = blob
    size = SIZE[dtype]
    start = offset + piece.offset * size
    stop = offset + piece.end * size
    irregular = strides is not None
    if item:  # its elements start somewhere in its slack, so that is read too
        slack = length - blob.nbytes
        stop += min(slack, MAX_SLACK)
        irregular = irregular or slack > MAX_SLACK
    return new(Input, (source, blob, piece, new(Range, (source, path, start, stop, version)), irregular))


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
        apart = [item.span for item in _every_input(self.moves) if item.irregular]
        ranges = [request for read in self.reads for request in read.requests()] + apart
        return ReadCost(sum(one.size for one in ranges), len(ranges))


def _every_input(moves: list[Move]) -> list[Input]:
    return [item for move in moves for item in move.inputs]


def schedule(wants: Iterable[Want], stored: Lookup, limit: int) -> Iterator[Batch]:
    """Batches that each read about `limit` bytes at most."""
    return batched(moves(wants, stored, limit), limit)


def moves(wants: Iterable[Want], stored: Lookup, limit: int) -> Iterator[Move]:
    """Cut each want into boxes that fit a batch, and find the stored pieces that each is made from."""
    for want in wants:
        if type(want.op) is Copy:
            yield from copies(want, want.op, stored[want.op.ref].near(want.box), limit)
            continue
        for box in _cut(want, stored, limit // 2):
            inputs = _inputs(want.op, box, stored)
            if len(inputs) > 1 and len({item.source for item in inputs}) > 1:
                inputs = [_bounded(item, limit // len(inputs)) for item in inputs]
            yield Move(Want(want.op, box, want.purpose), inputs)


def copies(want: Want, op: Copy, parts: Iterable[Part], limit: int) -> list[Move]:
    """The moves that copy what these parts hold of a want. Each has one input, so nothing is looked up twice."""
    _, wanted, purpose = want
    found = []
    for blob, piece in parts:
        overlap = piece.box.overlap(wanted)
        if overlap is None or not overlap.size:
            continue
        for box in _cut_within_piece(op, overlap, piece, limit // 2 // SIZE[blob.dtype]):
            share = want if box is wanted else new(Want, (op, box, purpose))
            found.append(new(Move, (share, [input_of(op.ref.source, blob, piece.part(box))])))
    return found


def _inputs(op: Op, box: Box, stored: Lookup) -> list[Input]:
    inputs = []
    for ref, needed in op.needs(box):
        for blob, piece in stored[ref].near(needed):
            if overlap := piece.box.overlap(needed):
                inputs.append(input_of(ref.source, blob, piece.part(overlap)))
    return inputs


def _bounded(item: Input, most: int) -> Input:
    """A box is cut to suit one source. Where another spreads it thinly, it is gathered there a slab at a time."""
    source, blob, piece, _, _ = item
    spread = piece.end - piece.offset
    if blob.item or blob.strides or spread < 4 * piece.box.size or spread * SIZE[blob.dtype] <= most:
        return item
    return input_of(source, *gathered(blob, piece))


def batched(moves: Iterable[Move], limit: int) -> Iterator[Batch]:
    """Group moves by where their bytes lie. A small move may take a batch a little past the limit."""
    batch = _OpenBatch()
    for move in sorted(moves, key=_place):
        growth = batch.growth(move)
        if batch.size + growth > limit and growth > limit // 64 and batch.moves:
            yield _batch(batch.moves)
            batch = _OpenBatch()
            growth = batch.growth(move)
        batch.add(move, growth)
        if batch.size > limit + limit // 8:
            yield _batch(batch.moves)
            batch = _OpenBatch()
    if batch.moves:
        yield _batch(batch.moves)


def _place(move: Move) -> tuple[str, str, int]:
    """The source, the file and the first byte of its first input."""
    first = move.inputs[0].span if move.inputs else _NOTHING
    return first[:3]


class _OpenBatch:
    """A batch that is being filled, with moves that come in the order of their first inputs' bytes."""

    __slots__ = ("_file", "_furthest", "_ranges", "moves", "size")

    def __init__(self) -> None:
        self.moves: list[Move] = []
        self.size = 0
        self._ranges: set[Range] = set()
        self._file = ("", "")  # the source and the path of the latest first input
        self._furthest = 0  # the byte that first inputs have reached there

    def growth(self, move: Move) -> int:
        """The further bytes that a move would read. Sibling ranks share theirs, and so do a tensor and its scales."""
        inputs = move.inputs
        if not inputs:
            return 0
        first = inputs[0].span
        added = 0
        if first not in self._ranges:
            source, path, start, stop, _ = first
            if self._furthest > start and (source, path) == self._file:
                start = min(self._furthest, stop)
            added = stop - start
        if len(inputs) > 1:
            others = {item.span for item in inputs} - self._ranges - {first}
            added += sum(one.size for one in others)
        return added

    def add(self, move: Move, growth: int) -> None:
        self.moves.append(move)
        self.size += growth
        if not move.inputs:
            return
        for item in move.inputs:
            self._ranges.add(item.span)
        source, path, _, stop, _ = move.inputs[0].span
        if stop > self._furthest or (source, path) != self._file:
            self._file = (source, path)
            self._furthest = stop


def head(item: Input) -> Range:
    """The bytes that hold an item's header, which says where its elements are."""
    blob = item.blob
    slack = max(blob.length - blob.nbytes, 0)
    return new(Range, (item.source, blob.path, blob.offset, blob.offset + min(slack, ITEM_HEAD), blob.version))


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


def _cut_within_piece(op: Op, box: Box, piece: Piece, elements: int) -> list[Box]:
    """Cut along the lines in which the piece is stored, so that each part is one run of bytes."""
    if piece.end - piece.offset <= elements:
        return [box]
    if not piece.transposed:
        return list(bands(op, box, elements // piece.row_step))
    step = max(elements // piece.column_step, 1)
    lefts = range(box.left // step * step, box.right, step)
    return [box._replace(left=max(left, box.left), right=min(left + step, box.right)) for left in lefts]


def _batch(moves: list[Move]) -> Batch:
    """The moves with the ranges to read, of which those that nearly touch are joined."""
    regular = [item for item in _every_input(moves) if not item.irregular]
    wanted = [item.span for item in regular] + [head(item) for item in regular if item.blob.item]
    reads: list[Range] = []
    for (source, path), in_file in itertools.groupby(sorted(wanted), operator.itemgetter(0, 1)):
        ranges = list(in_file)
        _, _, run_start, run_stop, version = ranges[0]
        for _, _, start, stop, _ in ranges:
            if start > run_stop + GAP:
                reads.append(Range(source, path, run_start, run_stop, version))
                run_start = start
            if stop > run_stop:
                run_stop = stop
        reads.append(Range(source, path, run_start, run_stop, version))
    return Batch(moves, reads)
