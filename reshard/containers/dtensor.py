"""State dicts of DTensors, one torch.save file for each rank.

Only the global shape, the placements and the rank's coordinate are used, since torch keeps changing the rest.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob, Shape, whole_numbers
from reshard.containers.sharded import Sharded
from reshard.containers.unpickle import fields, qualname
from reshard.errors import InputError, some
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each


class Spec(NamedTuple):
    dtype: str
    shape: Shape
    axes: tuple[int | None, ...] | None  # which one each of the mesh's cuts. None for a plain tensor, and a replica


class State(NamedTuple):
    arrays: dict[str, Sharded]
    spare: list[str]  # the files that only repeat other ranks' shards


_Shard = tuple[Shape, Blob | None]  # a rank's coordinate, and what it holds


def read_ranks(store: Reader, files: Mapping[str, FileInfo], paths: Sequence[str]) -> State:
    """`paths` are those of every rank."""
    shared = functools.cache(lambda value: value)  # half a million shards have a few dozen shapes

    def read(path: str) -> dict[str, tuple[Spec, _Shard]]:
        archive = torchzip.read_archive(store, path, files[path])
        if not isinstance(archive.value, dict) or not archive.value:
            raise InputError(f"{archive.name} is not a state dict. Copy it again.")
        found = {}
        for key, value in archive.value.items():
            spec, coordinate, tensor = _parsed(str(key), value, archive.name)
            blob = None if 0 in tensor.shape else archive.blob(tensor._replace(shape=shared(tensor.shape)))
            found[str(key)] = spec, (shared(coordinate), blob)
        return found

    first = read(paths[0])

    def shards(path: str) -> list[_Shard]:
        held = first if path == paths[0] else read(path)
        if odd := [key for key in first | held if key not in first or key not in held or held[key][0] != first[key][0]]:
            raise InputError(
                f"{store.name(path)} and {paths[0]} disagree on {some(odd)}. Use the files of one save, made without "
                "pipeline stages."
            )
        return [held[key][1] for key in first]

    ranks = for_each(store, shards, paths)
    arrays = {
        key: _joined(key, spec, [rank[number] for rank in ranks], paths, store)
        for number, (key, (spec, _)) in enumerate(first.items())
    }
    used = {run.blob.path for array in arrays.values() for run in array.runs}
    return State(arrays, [path for path in paths if path not in used])


def _parsed(key: str, value: Any, file: str) -> tuple[Spec, Shape, unpickle.Tensor]:
    if isinstance(value, unpickle.Tensor):
        return Spec(value.dtype, value.shape, None), (), value
    if not qualname(value).endswith(".DTensor"):
        kind = qualname(value).rpartition(".")[2] or type(value).__name__
        raise InputError(
            f"{key!r} in {file} is a {kind[:60]}, which reshard does not read. Save it with a device mesh."
        )
    try:
        arguments, state = value.state
        state = state[1] if isinstance(state, tuple) else state
        spec = fields(state["_spec"])
        local = state["_local_tensor"]
        coordinate = whole_numbers(fields(spec["mesh"])["_coordinate_on_dim"])
        shape = whole_numbers(arguments[2])
        axes = tuple(_axis(key, placement, len(shape), file) for placement in spec["placements"])
        if not isinstance(local, unpickle.Tensor) or len(axes) != len(coordinate):
            raise ValueError("its parts do not agree")
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{key!r} in {file} is a DTensor that cannot be placed ({error!r}). Copy it again.") from error
    return Spec(local.dtype, shape, axes), coordinate, local


def _axis(key: str, placement: Any, axes: int, file: str) -> int | None:
    kind = qualname(placement).rpartition(".")[2]
    if kind not in ("Shard", "Replicate"):
        raise InputError(
            f"{key!r} in {file} has the placement {kind[:60]}, and reshard knows only Shard and Replicate. "
            "Export it with the trainer's own tool."
        )
    return range(axes).index(range(axes)[fields(placement)["dim"]]) if kind == "Shard" else None


def _joined(key: str, spec: Spec, shards: list[_Shard], paths: Sequence[str], store: Reader) -> Sharded:
    dtype, shape, axes = spec
    if axes is None:  # every copy is kept, to be compared
        return Sharded.of_chunks(dtype, shape, [((0,) * len(shape), blob) for _, blob in shards if blob])
    coordinates = tuple(coordinate for coordinate, _ in shards)
    if (mesh := _mesh(coordinates)) is None:
        raise InputError(
            f"The {len(shards)} ranks in {store.url} do not each have one place in the mesh of {key!r}. Use the files "
            "of one save. If it had expert parallelism, export it with the trainer's own tool."
        )
    chunks = []
    for (offsets, sizes), (coordinate, blob), path in zip(
        _boxes(shape, axes, mesh, coordinates), shards, paths, strict=True
    ):
        if (blob and blob.shape) != (None if 0 in sizes else sizes):
            raise InputError(
                f"{key!r} in {store.name(path)} has the shape {list(blob.shape) if blob else [0]}, but its share of "
                f"{list(shape)} is {list(sizes)}. Use the files of one save."
            )
        if blob and not any(at for at, axis in zip(coordinate, axes, strict=True) if axis is None):
            chunks.append((offsets, blob))
    return Sharded.of_chunks(dtype, shape, chunks)


@functools.lru_cache(4)
def _mesh(coordinates: tuple[Shape, ...]) -> Shape | None:
    sizes = tuple(max(along) + 1 for along in zip(*coordinates, strict=True))
    return sizes if math.prod(sizes) == len(set(coordinates)) == len(coordinates) else None


@functools.lru_cache(32)
def _boxes(
    shape: Shape, axes: tuple[int | None, ...], mesh: Shape, coordinates: tuple[Shape, ...]
) -> list[tuple[Shape, Shape]]:
    """Each rank's offsets and sizes. As in torch.chunk, the last ranks can be short or empty."""
    boxes = []
    for coordinate in coordinates:
        offsets = [0] * len(shape)
        sizes = list(shape)
        for axis, ranks, at in zip(axes, mesh, coordinate, strict=True):
            if axis is not None:
                step = -(-sizes[axis] // ranks)
                start = min(at * step, sizes[axis])
                offsets[axis], sizes[axis] = offsets[axis] + start, min(step, sizes[axis] - start)
        boxes.append((tuple(offsets), tuple(sizes)))
    return boxes
