"""The tensors of a Hugging Face checkpoint under their stored names, dequantised as they are read."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch

from reshard.containers.blob import Blob
from reshard.containers.shard_index import ENTRY_FILES, SINGLE, read_weight_map, shard_paths
from reshard.containers.sharded import Sharded
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.hf import declared
from reshard.forward.rank.hf.names import is_routed
from reshard.forward.rank.hf.quantised import ACTIVATION_SCALE, Quantised, find_quantised
from reshard.forward.rank.tensors import (
    MANTISSA_BITS,
    Tensor,
    box_extents,
    box_span,
    list_files,
    precision_of,
    read_box,
    read_shards,
    shard_extents,
    torch_dtype,
)
from reshard.forward.records import Precision
from reshard.forward.request import Side
from reshard.storage import Reader
from reshard.storage.parallel import for_each


class TensorPart(NamedTuple):
    """Which part of a tensor is meant: all of it, one expert of a fused one, or some of a table's rows."""

    expert: int | None = None
    rows: range | None = None


WHOLE = TensorPart()


class Tensors(Protocol):
    """A checkpoint's tensors by name: those stored, or a view of them."""

    shapes: dict[str, tuple[int, ...]]
    precision: Precision

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        """Fill `out` with this part of the tensor."""

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        """The bytes of the side's own store that `read` will fetch."""


class Weights:
    """The tensors that a side stores."""

    def __init__(self, side: Side) -> None:
        self._store = side.store
        self._blobs = {} if side.arrays else _read_headers(side.store)
        self._arrays = side.arrays or self._blobs
        settings = declared.quantisation(side.config)
        self._quantised = find_quantised(self._blobs, settings)
        parts = {name for weight in self._quantised.values() for name in weight.stored}
        if parts:  # activations stay unquantised here
            parts.update(name for name in self._blobs if ACTIVATION_SCALE.fullmatch(name))
        plain = {name: array for name, array in self._arrays.items() if name not in parts}
        self.shapes = {name: array.shape for name, array in plain.items()}
        self.shapes |= {name: weight.shape for name, weight in self._quantised.items()}
        self.precision = precision_of((array.dtype, array.shape) for array in plain.values())
        if parts:
            self.precision = self.precision._replace(
                routed=_coarsest(weight for name, weight in self._quantised.items() if is_routed(name)),
                others=_coarsest(weight for name, weight in self._quantised.items() if not is_routed(name)),
                form=self._form(parts, settings.get("scale_fmt")),
            )

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        if name not in self._quantised:
            self._fill(name, part, out)
        elif part.rows is not None:
            if part.rows:
                out.copy_(self._decoded(name, part, out.device)[-len(part.rows) :])
        elif part.expert is None and out.ndim == 3:
            for expert, matrix in enumerate(out):
                self.read(name, matrix, TensorPart(expert))
        else:
            out.copy_(self._decoded(name, part, out.device))

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        if name not in self._quantised:
            return self._extents(name, part)
        extents = []
        for component, its_part in _components(self._quantised[name], part):
            extents += self._extents(component, its_part)
        return extents

    def _form(self, parts: set[str], scale_format: object) -> str:
        """A text that is equal for two checkpoints with the same scales, which should hold the same values."""
        dtypes = {tuple(self._blobs[part].dtype for part in weight.stored) for weight in self._quantised.values()}
        stored_bytes = sum(self._blobs[part].length for part in parts)
        return f"{sorted(dtypes)} {stored_bytes} {scale_format}"

    def _decoded(self, name: str, part: TensorPart, device: Any) -> Tensor:
        """Decoded where it will be used: the codes are the fewer bytes to copy there."""
        weight = self._quantised[name]
        components = []
        for component, its_part in _components(weight, part):
            blob = self._blobs[component]
            _, shape = _box(blob.shape, its_part)
            components.append(torch.empty(shape if part.expert is None else shape[1:], dtype=torch_dtype(blob.dtype)))
            self._fill(component, its_part, components[-1])
        return weight.decode(*(component.to(device) for component in components))

    def _fill(self, name: str, part: TensorPart, out: Tensor) -> None:
        array = self._arrays[name]
        corner, shape = _box(array.shape, part)
        if isinstance(array, Sharded):
            first = corner[0] * math.prod(shape[1:]) if corner else 0
            read_shards(self._store, array, first, out)
        else:
            read_box(self._store, array, corner, out if part.expert is None else out[None])

    def _extents(self, name: str, part: TensorPart) -> list[Extent]:
        array = self._arrays[name]
        corner, shape = _box(array.shape, part)
        if isinstance(array, Sharded):
            return shard_extents(array, *box_span(array.shape, corner, shape))
        return box_extents(array, corner, shape)


def _components(weight: Quantised, part: TensorPart) -> list[tuple[str, TensorPart]]:
    """What of each stored tensor decodes to a part. Rows come with those above them that share their scales."""
    if part.rows is None:
        return [(component, part) for component in weight.stored]
    tallest = max(filter(None, weight.heights))
    first = part.rows.start // tallest * tallest
    components = []
    for component, height in zip(weight.stored, weight.heights, strict=True):
        rows = range(first // height, math.ceil(part.rows.stop / height)) if height else None
        components.append((component, TensorPart(rows=rows)))
    return components


def _box(whole: tuple[int, ...], part: TensorPart) -> tuple[list[int], list[int]]:
    """The corner and the shape of a part of an array."""
    corner = [0] * len(whole)
    shape = list(whole)
    if part.expert is not None:
        corner[0] = part.expert
        shape[0] = 1
    elif part.rows is not None:
        corner[0] = part.rows.start
        shape[0] = len(part.rows)
    return corner, shape


def _coarsest(weights: Iterable[Quantised]) -> str | None:
    """The kind of quantisation, among these weights', that keeps the fewest bits."""
    return min((weight.kind for weight in weights), key=MANTISSA_BITS.__getitem__, default=None)


def _read_headers(store: Reader) -> dict[str, Blob]:
    """The arrays in the files that transformers would open: the single one if it is there, else the index's."""
    files = list_files(store)
    entry = next((name for name in ENTRY_FILES if name in files), SINGLE)
    paths = [entry]
    if entry.endswith(".json"):
        paths = shard_paths(read_weight_map(store, entry, files[entry]), store.name(entry))
    for path in paths:
        if path not in files:
            raise InputError(f"{store.name(path)} is missing, and transformers needs it. Copy the whole checkpoint.")
    headers = for_each(store, lambda path: file_arrays(store, path, files[path]), paths)
    return {name: blob for header in headers for name, blob in header.items()}
