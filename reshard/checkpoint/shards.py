"""Pieces of arrays that do not lie plainly in one blob."""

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
        for start, length, blob, at, _ in array.unrolled(run):
            for name, box, offset, down, across in piece.between(start, start + length):
                yield blob, new(Piece, (name, box, offset - start + at, down, across))


def gathered(blob: Blob, piece: Piece) -> tuple[Blob, Piece]:
    """A piece of a plain blob as a strided blob of its own, which is read without holding all that it spans."""
    size = SIZE[blob.dtype]
    shape = piece.box.shape
    offset = blob.offset + piece.offset * size
    length = (piece.end - piece.offset) * size
    own = blob._replace(offset=offset, length=length, shape=shape, strides=piece[3:] if shape != (1, 1) else None)
    return own, Piece(piece.tensor, piece.box, 0, shape[1], 1)


def _in_lines(piece: Piece, width: int) -> bool:
    """Whether each of its rows, or else each of its columns, lies within one row of the array."""
    rows, columns = piece.box.shape
    count, major, minor = (rows, piece.column_step, piece.row_step) if piece.transposed else (columns, *piece[3:])
    return major % width == 0 and piece.offset % width + (count - 1) * minor < width


def _columns(piece: Piece, run: ShardRun, width: int) -> Iterator[tuple[Blob, Piece]]:
    first_line, first = divmod(run.start, width)
    for part in piece.between(first_line * width, (first_line + run.lines) * width):
        (top, bottom, left, right) = part.box
        inside = first - part.offset % width
        step = min(part.row_step, part.column_step)
        low = -(-inside // step)
        high = -(-(inside + run.length) // step)
        box = Box(top + low, top + high, left, right) if part.transposed else Box(top, bottom, left + low, left + high)
        if kept := part.box.overlap(box):
            line, column = divmod(part.part(kept).offset, width)
            major = max(part.row_step, part.column_step) // width * run.length
            steps = (step, major) if part.transposed else (major, step)
            yield run.blob, Piece(part.tensor, kept, run.at + (line - first_line) * run.length + column - first, *steps)
