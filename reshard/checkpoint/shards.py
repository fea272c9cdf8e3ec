"""Pieces of arrays that do not lie plainly in one blob."""

import math
from collections.abc import Iterator

from reshard.containers.blob import Blob
from reshard.containers.sharded import Sharded, ShardRun
from reshard.dtypes import SIZE
from reshard.pieces import Box, Piece, new


def locate(array: Sharded, piece: Piece) -> Iterator[tuple[Blob, Piece]]:
    """The parts of a piece of the whole array, each as it lies in its blob."""
    for run in array.near(piece.offset, piece.end):
        if run.lines > 1 and _in_lines(piece, array.shape[-1]):
            yield from _columns(piece, run, array.shape[-1])
            continue
        for line in array.unrolled(run):
            for name, box, offset, row_step, column_step in piece.between(line.start, line.start + line.length):
                yield line.blob, new(Piece, (name, box, offset - line.start + line.at, row_step, column_step))


def gathered(blob: Blob, piece: Piece) -> tuple[Blob, Piece]:
    """A piece of a plain blob as a strided blob of its own, which is read without holding all that it spans."""
    size = SIZE[blob.dtype]
    shape = piece.box.shape
    offset = blob.offset + piece.offset * size
    length = (piece.end - piece.offset) * size
    strides = None if shape == (1, 1) else (piece.row_step, piece.column_step)
    strided = blob._replace(offset=offset, length=length, shape=shape, strides=strides)
    return strided, Piece(piece.tensor, piece.box, 0, shape[1], 1)


def _in_lines(piece: Piece, width: int) -> bool:
    """Whether each of its rows, or else each of its columns, lies within one row of the array."""
    rows, columns = piece.box.shape
    count = rows if piece.transposed else columns
    minor, major = sorted((piece.row_step, piece.column_step))
    return major % width == 0 and piece.offset % width + (count - 1) * minor < width


def _columns(piece: Piece, run: ShardRun, width: int) -> Iterator[tuple[Blob, Piece]]:
    """The parts of a piece that lie in a shard which holds only some of the array's columns."""
    first_line, first_column = divmod(run.start, width)
    for part in piece.between(first_line * width, (first_line + run.lines) * width):
        minor, major = sorted((part.row_step, part.column_step))
        # Along each of the part's lines, the shard holds the elements from `low` to `high`.
        skipped = first_column - part.offset % width
        low = math.ceil(skipped / minor)
        high = math.ceil((skipped + run.length) / minor)
        top, bottom, left, right = part.box
        box = Box(top + low, top + high, left, right) if part.transposed else Box(top, bottom, left + low, left + high)
        kept = part.box.overlap(box)
        if not kept:
            continue
        line, column = divmod(part.part(kept).offset, width)
        offset = run.at + (line - first_line) * run.length + column - first_column
        major_in_shard = major // width * run.length
        steps = (minor, major_in_shard) if part.transposed else (major_in_shard, minor)
        yield run.blob, Piece(part.tensor, kept, offset, *steps)
