"""The record in a shard's header that says where it lies in the whole parameter."""

import itertools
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
    def text(box: Box, cut: bool) -> str:
        start, stop = box[2:] if param.parallel == "row" else box[:2]
        return "|".join(f"{start},{stop},None" if cut and i == param.axis else _ALL for i in range(len(param.shape)))

    windows = _pairs(param, rank, ranks)
    pairs = ";".join(f"{text(local, len(windows) > 1)}#{text(whole, True)}" for local, whole in windows)
    return {"version": version, SHAPE: str(param.shape), PAIRS: pairs}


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
    windows = param.windows(rank, ranks)
    tops = itertools.accumulate((window.shape[0] for window in windows), initial=0)
    return [(Box(top, top + box.shape[0], 0, box.shape[1]), box) for top, box in zip(tops, windows, strict=False)]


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
    slices = [found for part in text.split("|") if (found := _SLICE.fullmatch(part))]
    if not len(slices) == text.count("|") + 1 == len(shape) <= 2:
        raise ValueError(f"{text[:40]!r} is not a slice of the shape {list(shape)}")
    edges = [
        default if edge == "None" else int(edge)
        for found, size in zip(slices, shape, strict=True)
        for edge, default in zip(found.groups(), (0, size), strict=True)
    ]
    return Box(*[*edges, 0, 1][:4])
