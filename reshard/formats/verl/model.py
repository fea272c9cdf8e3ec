"""The state dict of the model that verl trains: as a save of verl's has it, or as transformers would."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter

from reshard.checkpoint.checkpoint import Description
from reshard.containers.dtensor_writer import Mesh
from reshard.errors import InputError
from reshard.formats.hf import in_memory
from reshard.formats.verl import order
from reshard.pieces import Piece, Shape

_HEAD = "lm_head.weight"


@dataclass(frozen=True, eq=False)
class StateDictItem:
    """One key of the state dict."""

    key: str
    shape: Shape
    pieces: list[Piece]  # by their offsets
    is_buffer: bool
    is_alias: bool  # an earlier key has the same tensor, as a tied head's embedding does

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def names(self) -> list[str]:
        """Those of its logical tensors."""
        return list(dict.fromkeys(piece.tensor for piece in self.pieces))

    def between(self, start: int, stop: int, at: int = 0) -> Iterator[Piece]:
        """The pieces of these of its elements, in an array that holds them from its element `at`."""
        offsets, reach = self._index
        for piece in self.pieces[bisect.bisect_right(offsets, start - reach) : bisect.bisect_left(offsets, stop)]:
            for part in piece.between(start, stop):
                yield part._replace(offset=part.offset - start + at)

    @functools.cached_property
    def _index(self) -> tuple[list[int], int]:
        """Fused experts have hundreds of pieces, of which each of hundreds of ranks holds a few."""
        reach = max((piece.end - piece.offset for piece in self.pieces), default=0)
        return [piece.offset for piece in self.pieces], reach


@dataclass(frozen=True)
class SavedModel:
    """What a save of verl's shows of the job that will load it again."""

    items: Callable[[], list[StateDictItem] | None]  # None where the model holds an adapter, whose keys do not go on
    version: int  # FSDP's
    mesh: Mesh
    role: str
    is_by_rows: bool  # whether every parameter is cut as FSDP cuts it unless it is told otherwise


def items_of(
    shapes: Mapping[str, Shape], places: Mapping[str, list[Piece]], is_buffer: Callable[[str], bool]
) -> list[StateDictItem]:
    """The items of these keys, in their order."""
    items = []
    seen: set[Piece] = set()
    for key, shape in shapes.items():
        pieces = sorted(places[key], key=attrgetter("offset"))
        is_alias = bool(pieces) and pieces[0] in seen
        seen.update(pieces[:1])
        items.append(StateDictItem(key, shape, pieces, is_buffer(key), is_alias))
    return items


def in_transformers(model: Description) -> list[StateDictItem]:
    """The items of the model that verl builds from this one's config. Raises an InputError with the cause alone."""
    arch = model.arch
    if arch.mtp_layers:
        raise InputError("transformers builds no MTP layers. Give --mtp drop.")
    shapes = {}
    places = {}
    for entry in in_memory.state_dict(model):
        shapes[entry.key] = entry.stored_shape
        places[entry.key] = entry.all_pieces()
    if arch.tied and not arch.labels:
        embedding = next(key for key, pieces in places.items() if pieces[0].tensor == "embed")
        shapes[_HEAD] = shapes[embedding]
        places[_HEAD] = places[embedding]
    ordered = {key: shapes[key] for key in order.in_order(shapes, model.family.model_type)}
    return items_of(ordered, places, order.is_buffer)


def parameters_of(items: Iterable[StateDictItem]) -> list[StateDictItem]:
    """As `module.parameters()` gives them. It walks the modules as `state_dict()` does, and yields each tensor once."""
    return [item for item in items if not item.is_buffer and not item.is_alias]
