"""State dicts of DTensors, one torch.save file for each rank.

Only the global shape, the placements and the rank's coordinate are used, since torch keeps changing the rest.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob, Shape, whole_numbers
from reshard.containers.sharded import Sharded
from reshard.containers.unpickle import fields, qualname
from reshard.errors import InputError, some
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each


class TensorSpec(NamedTuple):
    dtype: str
    shape: Shape
    axes: tuple[int | None, ...] | None  # by mesh axis, the axis that it cuts, if any. None for a plain tensor


class RankArrays(NamedTuple):
    arrays: dict[str, Sharded]
    spare: list[str]  # the files that only repeat other ranks' shards
    axes: dict[str, tuple[int | None, ...] | None]  # of each array, as in its TensorSpec
    mesh: Shape  # the sizes of the first DTensor's. Empty if there is none
    device: str | None  # that mesh's type of device, where the pickle spells it out


_Shard = tuple[Shape, Blob | None]  # a rank's coordinate, and what it holds


def read_ranks(
    store: Reader,
    files: Mapping[str, FileInfo],
    paths: Sequence[str],
    state_dict: Callable[[torchzip.Archive], Any] = lambda archive: archive.value,
) -> RankArrays:
    """The arrays that the files of every rank hold between them. `state_dict` finds a file's tensors, by key."""
    devices: list[str | None] = []
    shared = functools.cache(lambda value: value)  # half a million shards have a few dozen shapes

    def read(path: str) -> dict[str, tuple[TensorSpec, _Shard]]:
        archive = torchzip.read_archive(store, path, files[path])
        values = state_dict(archive)
        if not isinstance(values, dict) or not values:
            raise InputError(f"{archive.name} is not a state dict. Copy it again.")
        shards_by_key = {}
        for key, value in values.items():
            spec, coordinate, tensor = _parsed(str(key), value, archive.name)
            blob = None if 0 in tensor.shape else archive.blob(tensor._replace(shape=shared(tensor.shape)))
            shards_by_key[str(key)] = spec, (shared(coordinate), blob)
            if coordinate and not devices:
                devices.append(_device(value))
        return shards_by_key

    first = read(paths[0])
    first_specs = {key: spec for key, (spec, _) in first.items()}

    def shards(path: str) -> list[_Shard]:
        saved = first if path == paths[0] else read(path)
        specs = {key: spec for key, (spec, _) in saved.items()}
        if odd := [key for key in first_specs | specs if specs.get(key) != first_specs.get(key)]:
            raise InputError(
                f"{store.name(path)} and {paths[0]} disagree on {some(odd)}. Use the files of one save, made without "
                "pipeline stages."
            )
        return [saved[key][1] for key in first]

    ranks = for_each(store, shards, paths)
    arrays = {}
    for number, (key, spec) in enumerate(first_specs.items()):
        arrays[key] = _joined(key, spec, [rank[number] for rank in ranks], paths, store)
    used = {run.blob.path for array in arrays.values() for run in array.runs}
    spare = [path for path in paths if path not in used]
    axes = {key: spec.axes for key, spec in first_specs.items()}
    sharded = next((number for number, cut in enumerate(axes.values()) if cut), None)
    if sharded is None:
        return RankArrays(arrays, spare, axes, (), None)
    first_dtensor = [rank[sharded] for rank in ranks]
    coordinates = tuple(coordinate for coordinate, _ in first_dtensor)
    return RankArrays(arrays, spare, axes, _mesh(coordinates) or (), devices[0])


def _device(dtensor: Any) -> str | None:
    mesh = fields(fields(_attributes(dtensor)["_spec"])["mesh"])
    device = mesh.get("_device_type", mesh.get("device_type"))
    return device if isinstance(device, str) else None


def _attributes(dtensor: Any) -> Any:
    _, state = dtensor.state
    return state[1] if isinstance(state, tuple) else state


def _parsed(key: str, value: Any, file: str) -> tuple[TensorSpec, Shape, unpickle.Tensor]:
    if isinstance(value, unpickle.Tensor):
        return TensorSpec(value.dtype, value.shape, None), (), value
    if not qualname(value).endswith(".DTensor"):
        kind = qualname(value).rpartition(".")[2] or type(value).__name__
        raise InputError(
            f"{key!r} in {file} is a {kind[:60]}, which reshard does not read. Save it with a device mesh."
        )
    try:
        arguments, _ = value.state
        state = _attributes(value)
        spec = fields(state["_spec"])
        local = state["_local_tensor"]
        coordinate = whole_numbers(fields(spec["mesh"])["_coordinate_on_dim"])
        shape = whole_numbers(arguments[2])
        axes = tuple(_axis(key, placement, len(shape), file) for placement in spec["placements"])
        if not isinstance(local, unpickle.Tensor) or len(axes) != len(coordinate):
            raise ValueError("its parts do not agree")
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{key!r} in {file} is a DTensor that cannot be placed ({error!r}). Copy it again.") from error
    return TensorSpec(local.dtype, shape, axes), coordinate, local


def _axis(key: str, placement: Any, axes: int, file: str) -> int | None:
    kind = qualname(placement).rpartition(".")[2]
    if kind not in ("Shard", "Replicate"):
        raise InputError(
            f"{key!r} in {file} has the placement {kind[:60]}, and reshard knows only Shard and Replicate. "
            "Export it with the trainer's own tool."
        )
    if kind == "Replicate":
        return None
    dim: int = fields(placement)["dim"]
    return range(axes)[dim]  # this counts a negative one from the end, and raises for anything that is no axis


def _joined(key: str, spec: TensorSpec, shards: list[_Shard], paths: Sequence[str], store: Reader) -> Sharded:
    dtype, shape, axes = spec
    if axes is None:  # every copy is kept, to be compared
        return Sharded.of_chunks(dtype, shape, [((0,) * len(shape), blob) for _, blob in shards if blob])
    coordinates = tuple(coordinate for coordinate, _ in shards)
    mesh = _mesh(coordinates)
    if mesh is None:
        raise InputError(
            f"The {len(shards)} ranks in {store.url} do not each have one place in the mesh of {key!r}. Use the files "
            "of one save. If it had expert parallelism, export it with the trainer's own tool."
        )
    chunks = []
    boxes = _boxes(shape, axes, mesh, coordinates)
    for (offsets, sizes), (coordinate, blob), path in zip(boxes, shards, paths, strict=True):
        fits = blob.shape == sizes if blob else 0 in sizes
        if not fits:
            raise InputError(
                f"{key!r} in {store.name(path)} has the shape {list(blob.shape) if blob else [0]}, but its share of "
                f"{list(shape)} is {list(sizes)}. Use the files of one save."
            )
        is_replica = any(at for at, axis in zip(coordinate, axes, strict=True) if axis is None)
        if blob and not is_replica:
            chunks.append((offsets, blob))
    return Sharded.of_chunks(dtype, shape, chunks)


@functools.lru_cache(4)
def _mesh(coordinates: tuple[Shape, ...]) -> Shape | None:
    """The sizes of the mesh that these coordinates fill, each place once. None if there is none."""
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
                offsets[axis] += start
                sizes[axis] = min(step, sizes[axis] - start)
        boxes.append((tuple(offsets), tuple(sizes)))
    return boxes
