"""Windows: a range along each axis of one of a target's arrays, and the pieces that fill it."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from reshard.checkpoint.target import OutArray, OutFile
from reshard.containers.blob import Blob
from reshard.dtypes import SIZE
from reshard.pieces import Box, Piece, Shape

Window = tuple[range, ...]  # each has the step 1


def whole_window(shape: Shape) -> Window:
    return tuple(map(range, shape))


def shape_of(window: Window) -> Shape:
    return tuple(map(len, window))


class KeyedArray(NamedTuple):
    """What a target's file holds under one key."""

    dtype: str
    shape: Shape
    members: list[OutArray]  # of one size, back to back: one for each expert where those are stacked


def keyed_arrays(file: OutFile, header: Mapping[str, Blob]) -> dict[str, KeyedArray]:
    """The arrays of a planned file, by the keys that its header gives them."""
    by_offset = {}
    offset = 0
    for section in file.sections:
        for extent in section.extents:
            if isinstance(extent, OutArray) and extent.size:
                by_offset[offset] = extent
            offset += len(extent)
    arrays = {}
    for key, blob in header.items():
        members = []
        offset = blob.offset
        while offset < blob.offset + blob.length:
            members.append(by_offset[offset])
            offset += members[-1].size
        arrays[key] = KeyedArray(blob.dtype, blob.shape, members)
    return arrays


def cut_out(array: KeyedArray, window: Window) -> tuple[Window, list[Piece]]:
    """A window that holds this one, and its pieces as an array of its own.

    It is wider only where several axes make up one row of a tensor, as in packed codes and convolutions.
    """
    if 0 in shape_of(window):
        return window, []
    whole = whole_window(array.shape)
    axis = _first_axis_of_lines(array)
    if window == whole or axis is None:
        return whole, _all_pieces(array)
    window = window[: axis + 1] + whole[axis + 1 :]
    width = math.prod(array.shape[axis:])
    within = range(width)
    if axis < len(window):
        inner = width // array.shape[axis]
        within = range(window[axis].start * inner, window[axis].stop * inner)

    member_lines = array.members[0].size // SIZE[array.dtype] // width
    pieces = []
    offset = 0
    for lines in _runs(array.shape[:axis], window[:axis]):
        for number in range(lines.start // member_lines, math.ceil(lines.stop / member_lines)):
            own_lines = range(lines.start - number * member_lines, lines.stop - number * member_lines)
            for piece in array.members[number].pieces:
                if part := _clipped(piece, width, own_lines, within):
                    pieces.append(part._replace(offset=offset + part.offset))
        offset += len(lines) * len(within)
    return window, pieces


def _all_pieces(array: KeyedArray) -> list[Piece]:
    pieces = []
    for number, member in enumerate(array.members):
        start = number * member.size // SIZE[array.dtype]
        pieces += [piece._replace(offset=start + piece.offset) for piece in member.pieces]
    return pieces


def _is_by_columns(piece: Piece) -> bool:
    return piece.column_step > 1


def _first_axis_of_lines(array: KeyedArray) -> int | None:
    """The axis from which on the array's axes make up a line: a row of its tensors, or a column if it turns them."""
    piece = array.members[0].geometry[0]
    width = piece.column_step if _is_by_columns(piece) else piece.box.shape[1]
    axes = range(len(array.shape) + 1)
    return next((axis for axis in axes if math.prod(array.shape[axis:]) == width), None)


def _runs(shape: Shape, window: Window) -> Iterator[range]:
    """The elements of a window as runs of a flat array, in order."""
    if not shape:
        yield range(1)
        return
    *outer, last = window
    for position in itertools.product(*outer):
        start = 0
        for index, size in zip(position, shape[1:], strict=True):
            start = (start + index) * size
        yield range(start + last.start, start + last.stop)


def _clipped(piece: Piece, width: int, lines: range, within: range) -> Piece | None:
    """What a piece has in this range of each of these lines, placed as in an array that holds only that."""
    top, bottom, left, right = piece.box
    along = range(top, bottom)
    across = range(left, right)
    line_step = max(piece.row_step // width, 1)  # a lone row may state any step
    step = piece.column_step
    if _is_by_columns(piece):
        along, across = across, along
        line_step = piece.column_step // width
        step = piece.row_step
    first_line, first_place = divmod(piece.offset, width)
    along, line = _inside(along, first_line, line_step, lines)
    across, place = _inside(across, first_place, step, within)
    if not along or not across:
        return None
    offset = line * len(within) + place
    if _is_by_columns(piece):
        box = Box(across.start, across.stop, along.start, along.stop)
        return Piece(piece.tensor, box, offset, step, line_step * len(within))
    box = Box(along.start, along.stop, across.start, across.stop)
    return Piece(piece.tensor, box, offset, line_step * len(within), step)


def _inside(indices: range, start: int, step: int, wanted: range) -> tuple[range, int]:
    """Of indices that lie at every `step`th place from `start`, those in `wanted`, and how far in the first lies."""
    first = max(-((start - wanted.start) // step), 0)
    stop = max(-((start - wanted.stop) // step), 0)
    return indices[first:stop], start + first * step - wanted.start
