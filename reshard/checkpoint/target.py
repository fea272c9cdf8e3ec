"""A checkpoint to be written: files, as constant bytes and arrays made of pieces."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.optimizer import Training, is_state
from reshard.checkpoint.run_state import Rng
from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.side_files import SmallFile
from reshard.dtypes import SIZE, main_dtype
from reshard.encodings.base import Encoding
from reshard.engines import Misload
from reshard.errors import InputError
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.model import Shape
from reshard.options.table import ForWriters
from reshard.pieces import PADDING, Piece, prefixed


class OutArray:
    """An array of a target. It is compared by identity: one that several files hold is made once."""

    __slots__ = ("dtype", "geometry", "prefix", "size")

    def __init__(self, dtype: str, size: int, geometry: list[Piece], prefix: str = "") -> None:
        """Equal layers and experts share their `geometry`: pieces whose names lack the prefix."""
        self.dtype = dtype
        self.size = size
        self.geometry = geometry
        self.prefix = prefix

    @property
    def pieces(self) -> list[Piece]:
        return prefixed(self.prefix, self.geometry)

    def name_of(self, piece: Piece) -> str:
        """The whole name of a piece of its geometry."""
        if piece.tensor == PADDING:
            return PADDING
        return self.prefix + piece.tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return OutArray, (self.dtype, self.size, self.geometry, self.prefix)

    def __len__(self) -> int:
        return self.size


@dataclass(frozen=True, eq=False)
class Directory:
    """Bytes with gaps for the CRC-32 of each array since the file's start, or since the directory before."""

    data: bytes
    crc_at: list[int]

    def __len__(self) -> int:
        return len(self.data)


Extent = bytes | OutArray | Directory


class FileSection(NamedTuple):
    """A run of a file. Sections of one group have the same layout, and draw on the same rows of the source."""

    group: object
    extents: list[Extent]


class OutFile(NamedTuple):
    path: str
    sections: list[FileSection]
    precut: bool = False  # each section is one part, within the PartLimits, that needs no other's CRC


@dataclass
class Target:
    files: list[OutFile]
    small_files: Mapping[str, SmallFile]
    entry_files: dict[str, bytes]  # what loaders look for. They are written last, in this order
    folder: str = ""  # the one that holds the weights
    ranks: list[dict[str, Any]] = field(default_factory=list)  # what each rank holds, for people
    warnings: list[str] = field(default_factory=list)
    choices: Mapping[str, str] = field(default_factory=dict)  # the options that the format settled, where they matter
    gaps: list[Gap] = field(default_factory=list)
    misloads: list[Misload] = field(default_factory=list)
    undecided: str = ""  # a choice that only the user can make, as a refusal. It can be planned, but not written

    def every_small_file(self) -> dict[str, SmallFile]:
        return {**self.small_files, **self.entry_files}


class TensorType(NamedTuple):
    dtype: str
    shape: Shape


@dataclass(frozen=True)
class Contents:
    """What a target is to hold."""

    model: Description
    tensors: Mapping[str, TensorType]
    iteration: int = 0
    saved_run: SavedRun = field(default_factory=SavedRun)  # the source's
    training: Training | None = None  # where the tensors include optimizer state
    encodings: Mapping[str, Encoding] = field(default_factory=dict)  # `tensors` has the components of these
    rope_override: bool | None = None  # the source's
    as_saved: Any = None  # the source's, whatever its format
    rng: Rng | None = None  # where the target's ranks are those that saved it

    @property
    def main_dtype(self) -> str:
        """The type of most of the weights' values."""
        tensors = Counter(tensor for name, tensor in self.tensors.items() if not is_state(name))
        counts = ((tensor.dtype, count * math.prod(tensor.shape)) for tensor, count in tensors.items())
        return main_dtype(counts) or "bf16"

    def array(
        self, key: str, shape: Shape, pieces: list[Piece], also: Iterable[str] = (), prefix: str = ""
    ) -> OutArray:
        """An array of these pieces. `also` names tensors that must share its type, in full."""
        names = [*also, *[prefix + piece.tensor for piece in pieces if piece.tensor != PADDING]]
        dtypes = {self.tensors[name].dtype for name in names}
        if len(dtypes) > 1:
            raise mixed(key, dtypes)
        dtype = dtypes.pop()
        return OutArray(dtype, math.prod(shape) * SIZE[dtype], pieces, prefix)


def mixed(key: str, dtypes: Iterable[str]) -> InputError:
    return InputError(f"{key} would join tensors of the types {' and '.join(sorted(dtypes))}. Choose one with --dtype.")


class PartLimits(NamedTuple):
    """What a writer that cuts its own files into parts must keep to."""

    largest: int = 0  # bytes, which one unit can write at once
    smallest: int = 0  # bytes, for each part of a file but the last
    per_file: int = 1


@dataclass(frozen=True)
class WriteOptions(ForWriters):
    """How the user asked for a target to be written."""

    layout: Layout
    rope_interleaved: bool = False
    parts: PartLimits = field(default_factory=PartLimits)  # the planner fills this in
