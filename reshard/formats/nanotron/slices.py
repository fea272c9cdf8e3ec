"""The record in a shard's header that says where it lies in the whole parameter."""

import re
from collections.abc import Mapping

from reshard.errors import InputError
from reshard.model import Shape
from reshard.pieces import Box
from reshard.sharding import Param

SHAPE = "unsharded_shape"
PAIRS = "local_global_slices_pairs"
_SIZE = re.compile(r" ?(?:([0-9]{1,15})|np\.int(?:32|64)\(([0-9]{1,15})\))")  # the second is NumPy 2's repr
_SLICE = re.compile(r"(None|[0-9]{1,15}),(None|[0-9]{1,15}),(?:None|1)")
_ALL = "None,None,None"


def record(param: Param, rank: int, ranks: int, version: str) -> dict[str, str]:
    """The metadata of one rank's file."""
    windows = _pairs(param, rank, ranks)
    pairs = []
    for local, whole in windows:
        local_text = _slices_text(param, local, is_cut=len(windows) > 1)
        pairs.append(f"{local_text}#{_slices_text(param, whole, is_cut=True)}")
    return {"version": version, SHAPE: str(param.shape), PAIRS: ";".join(pairs)}


def _slices_text(param: Param, box: Box, is_cut: bool) -> str:
    slices = [_ALL] * len(param.shape)
    if is_cut and param.axis is not None:
        slices[param.axis] = (
            f"{box.left},{box.right},None" if param.parallel == "row" else f"{box.top},{box.bottom},None"
        )
    return "|".join(slices)


def check_record(metadata: Mapping[str, object], param: Param, rank: int, ranks: int, file: str) -> None:
    """nanotron goes by a file's name at the saved layout and by its record at any other, so the two must agree."""
    try:
        shape = _shape(metadata.get(SHAPE))
        windows = _windows(metadata.get(PAIRS), param.shard_shape(ranks), shape)
    except ValueError as error:
        raise InputError(f"{file} has no usable slice record: {error}. Copy or save it again.") from error
    if shape != param.shape:
        raise InputError(
            f"{file} is a share of the shape {list(shape)}, but the architecture needs {list(param.shape)}. "
            "Use the config that belongs to these weights."
        )
    if sorted(windows) != _pairs(param, rank, ranks):
        raise InputError(
            f"{file} is named for TP rank {rank} of {ranks}, but its slice record describes another share. "
            "Give the files back their names, or copy the checkpoint again."
        )


def _pairs(param: Param, rank: int, ranks: int) -> list[tuple[Box, Box]]:
    """Boxes of a rank's shard, each with its place in the whole parameter."""
    pairs = []
    top = 0
    for window in param.windows(rank, ranks):
        rows, columns = window.shape
        pairs.append((Box(top, top + rows, 0, columns), window))
        top += rows
    return pairs


def _shape(text: object) -> Shape:
    if isinstance(text, str) and text.startswith("(") and text.endswith(")"):
        sizes = [_SIZE.fullmatch(size) for size in text[1:-1].removesuffix(",").split(",")]
        if all(sizes):
            return tuple(int(size[1] or size[2]) for size in sizes if size)
    raise ValueError(f"{SHAPE} is {str(text)[:40]!r}")


def _windows(text: object, shard: Shape, whole: Shape) -> list[tuple[Box, Box]]:
    if not isinstance(text, str):
        raise ValueError(f"{PAIRS} is missing")
    pairs = (pair.partition("#") for pair in text.split(";"))
    return [(_box(local, shard), _box(place, whole)) for local, _, place in pairs]


def _box(text: str, shape: Shape) -> Box:
    """The box that one slice for each axis gives."""
    parts = text.split("|")
    matches = list(filter(None, map(_SLICE.fullmatch, parts)))
    if not len(matches) == len(parts) == len(shape) <= 2:
        raise ValueError(f"{text[:40]!r} is not a slice of the shape {list(shape)}")
    edges = []
    for match, size in zip(matches, shape, strict=True):
        start, stop = match.groups()
        edges.append(0 if start == "None" else int(start))
        edges.append(size if stop == "None" else int(stop))
    if len(shape) == 1:  # a vector is one column
        edges += [0, 1]
    return Box(*edges)
