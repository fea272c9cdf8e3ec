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
    op: Op
    box: Box
    purpose: Any  # for the task that asked


class Input(NamedTuple):
    source: str
    blob: Blob
    piece: Piece

    @property
    def irregular(self) -> bool:
        """Whether it must be read on its own, because its elements are not known to be one run of bytes."""
        return self.blob.strides is not None or (self.blob.item and self.blob.length - self.blob.nbytes > MAX_SLACK)


class Range(NamedTuple):
    source: str
    path: str
    start: int
    stop: int
    version: str | None


_NOTHING = Range("", "", 0, 0, None)


class Move(NamedTuple):
    want: Want
    inputs: list[Input]


class Batch(NamedTuple):
    moves: list[Move]
    reads: list[Range]

    def cost(self) -> tuple[int, int]:
        """Bytes and requests. Those of irregular inputs are the least that they can be."""
        apart = [span(item) for move in self.moves for item in move.inputs if item.irregular]
        return sum(r.stop - r.start for r in self.reads + apart), len(self.reads) + len(apart)


def schedule(wants: Iterable[Want], stored: Lookup, limit: int) -> Iterator[Batch]:
    """Batches that each read about `limit` bytes at most."""
    return batched(moves(wants, stored, limit), limit)


def moves(wants: Iterable[Want], stored: Lookup, limit: int) -> Iterator[Move]:
    for want in wants:
        for box in _cut(want, stored, limit // 2):
            inputs = [
                Input(ref.source, blob, piece.part(part))
                for ref, needed in want.op.needs(box)
                for blob, piece in stored[ref].near(needed)
                if (part := piece.box.overlap(needed))
            ]
            if len(inputs) > 1 and len({item.source for item in inputs}) > 1:
                inputs = [_bounded(item, limit // len(inputs)) for item in inputs]
            yield Move(Want(want.op, box, want.purpose), inputs)


def _bounded(item: Input, most: int) -> Input:
    """A box is cut to suit one source. Where another spreads it thinly, it is gathered there a slab at a time."""
    source, blob, piece = item
    spread = piece.end - piece.offset
    if blob.item or blob.strides or spread < 4 * piece.box.size or spread * SIZE[blob.dtype] <= most:
        return item
    return Input(source, *gathered(blob, piece))


def batched(moves: Iterable[Move], limit: int) -> Iterator[Batch]:
    batch: list[Move] = []
    ranges: set[Range] = set()
    size = 0
    last = _NOTHING
    ordered = ((span(move.inputs[0]) if move.inputs else _NOTHING, move) for move in moves)
    for first, move in sorted(ordered, key=lambda pair: pair[0][:3]):
        own = {first} if len(move.inputs) == 1 else {span(item) for item in move.inputs}
        # Moves that feed sibling ranks, or a tensor and its scales, share their bytes.
        shared = (
            max(min(last.stop, first.stop) - first.start, 0) if last[:2] == first[:2] and first not in ranges else 0
        )
        added = sum(r.stop - r.start for r in own - ranges) - shared
        if batch and size + added > limit and added > limit // 64:
            yield _batch(batch)
            batch = []
            ranges = set()
            size = 0
            last = first
            added = sum(r.stop - r.start for r in own)
        batch.append(move)
        ranges |= own
        size += added
        last = first if last[:2] != first[:2] or first.stop > last.stop else last
        if size > limit + limit // 8:
            yield _batch(batch)
            batch = []
            ranges = set()
            size = 0
            last = _NOTHING
    if batch:
        yield _batch(batch)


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
    blob = item.blob
    return Range(
        item.source,
        blob.path,
        blob.offset,
        blob.offset + min(max(blob.length - blob.nbytes, 0), ITEM_HEAD),
        blob.version,
    )


def bands(op: Op, box: Box, rows: int) -> Iterator[Box]:
    """The box, cut on a grid of about this many source rows. All who want one tensor get the same cuts."""
    rows = max(op.band_rows(rows), 1)
    for top in range(box.top // rows * rows, box.bottom, rows):
        yield Box(max(top, box.top), min(top + rows, box.bottom), box.left, box.right)


def _cut(want: Want, stored: Lookup, limit: int) -> Iterator[Box]:
    if not want.box.size:
        return
    if not (needs := want.op.needs(want.box)):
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
            if piece.end - piece.offset <= elements:
                yield box
            elif piece.transposed:
                step = max(elements // piece.column_step, 1)
                for left in range(box.left // step * step, box.right, step):
                    yield box._replace(left=max(left, box.left), right=min(left + step, box.right))
            else:
                yield from bands(want.op, box, elements // piece.row_step)


def _batch(moves: list[Move]) -> Batch:
    regular = [item for move in moves for item in move.inputs if not item.irregular]
    reads: list[Range] = []
    for wanted in sorted({*map(span, regular), *(head(item) for item in regular if item.blob.item)}):
        if reads and reads[-1][:2] == wanted[:2] and wanted.start <= reads[-1].stop + GAP:
            if wanted.stop > reads[-1].stop:
                reads[-1] = reads[-1]._replace(stop=wanted.stop)
        else:
            reads.append(wanted)
    return Batch(moves, reads)
