"""The state of each rank's random generators: from torch_dist's objects or from rank files, and to a target's."""

import itertools
import math
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.checkpoint.run_state import Rng
from reshard.checkpoint.saved_run import SavedRun
from reshard.containers import pickler, torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.containers.plain import as_builtins
from reshard.errors import InputError
from reshard.formats.megatron.args.run_config import PER_DP_RANK
from reshard.formats.megatron.legacy.rank_files import SavedRank
from reshard.layout import MAX_RANKS, Layout
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each

KEY = "rng_state"
RNG_FILE = "__rng_state.distcp"
# Megatron-LM 0.21 always has the third axis, of DP ranks. Bridge and older releases have it only with EP.
_OBJECT = re.compile(rf"{KEY}/shard_(?P<rank>\d{{1,7}}(\.\d{{1,7}}){{1,2}})_(?P<grid>\d{{1,7}}(\.\d{{1,7}}){{1,2}})")
_MAX_BYTES = 64 << 20  # of one rank's. It has 10 kB, for each DP rank under --data-parallel-random-init
_NOT_PLAIN = "It holds a generator in a form that reshard does not know."


def same_ranks(saved: Layout | None, layout: Layout) -> bool:
    """Whether each rank has the place that it was seeded for. Which layers a stage holds does not matter."""
    if saved is None:
        return False
    return (saved.tp, saved.pp, saved.ep, saved.etp) == (layout.tp, layout.pp, layout.ep, layout.etp)


def objects_among(objects: Mapping[str, Blob]) -> dict[str, Blob]:
    return {key: blob for key, blob in objects.items() if key.startswith(f"{KEY}/")}


def from_objects(store: Reader, objects: Mapping[str, Blob], layout: Layout, args: Mapping[str, Any]) -> Rng:
    """Each rank's object is taken byte for byte."""
    grids: dict[tuple[int, ...], dict[tuple[int, ...], Blob]] = {}
    for key, blob in objects.items():
        if match := _OBJECT.fullmatch(key):
            grids.setdefault(_numbers(match["grid"]), {})[_numbers(match["rank"])] = blob
    grid = max(grids, key=len, default=())
    blobs = grids.get(grid, {})
    fits = grid[:2] == (layout.pp, layout.tp) and math.prod(grid) == len(blobs)
    if not fits or blobs.keys() != set(itertools.product(*map(range, grid))):
        raise InputError(f"It is not that of every rank of {layout}.")
    distinct = list(dict.fromkeys(blobs.values()))
    data = dict(zip(distinct, for_each(store, lambda blob: _read(store, blob), distinct), strict=True))
    if len(grid) == 3:
        return Rng({(pp, tp, dp): data[blob] for (pp, tp, dp), blob in blobs.items()}, grid[2])
    size = _saved_dp(layout, args)
    return Rng({(pp, tp, dp): data[blobs[pp, tp]] for pp, tp, dp in _ranks(layout, size)}, size)


def from_rank_files(
    store: Reader, files: Mapping[str, FileInfo], ranks: Sequence[SavedRank], layout: Layout, args: Mapping[str, Any]
) -> Rng:
    """Each rank gets the state in the file that it would load."""
    states = for_each(store, lambda rank: _in_rank_file(store, rank.file.path, files), ranks)
    by_file = {(rank.pp, rank.tp, rank.ep): state for rank, state in zip(ranks, states, strict=True)}
    size = _saved_dp(layout, args)
    by_rank = {}
    for pp, tp, dp in _ranks(layout, size):
        ep = (dp * layout.tp + tp) // layout.etp % layout.ep
        by_rank[pp, tp, dp] = by_file[pp, tp, ep]
    return Rng(by_rank, size)


def seeding_args(run: SavedRun) -> dict[str, Any]:
    """The argument under which each DP rank takes its own state from a list of all."""
    is_on = run.section_if_any("rng").get(PER_DP_RANK, run.args.get(PER_DP_RANK))
    return {PER_DP_RANK: True} if is_on is True else {}


def target_args(rng: Rng, layout: Layout, run: SavedRun) -> dict[str, Any]:
    """Megatron-LM 0.21 loads the state only in a job of the world size that these record."""
    args: dict[str, Any] = {"no_save_rng": False} | seeding_args(run)
    if rng.dp:
        args["world_size"] = layout.pp * layout.tp * rng.dp
    return args


def list_in(objects: dict[str, Blob], rng: Rng | None, layout: Layout) -> dict[str, bytes]:
    """Add the state to an index's objects, under the keys of every release. Returns the file that holds it."""
    if rng is None:
        return {}
    places: dict[bytes, Blob] = {}
    size = 0
    for (pp, tp, dp), state in sorted(rng.states.items()):
        if state not in places:
            places[state] = Blob(RNG_FILE, size, len(state), "uint8", ())
            size += len(state)
        if dp == 0:
            objects[f"{KEY}/shard_{pp}.{tp}_{layout.pp}.{layout.tp}"] = places[state]
        if rng.dp:
            objects[f"{KEY}/shard_{pp}.{tp}.{dp}_{layout.pp}.{layout.tp}.{rng.dp}"] = places[state]
    return {RNG_FILE: b"".join(places)}


def _numbers(dotted: str) -> tuple[int, ...]:
    return tuple(map(int, dotted.split(".")))


def _ranks(layout: Layout, dp: int) -> list[tuple[int, int, int]]:
    return list(itertools.product(range(layout.pp), range(layout.tp), range(dp or 1)))


def _saved_dp(layout: Layout, args: Mapping[str, Any]) -> int:
    world = args.get("world_size")
    if type(world) is not int or not 0 < world <= MAX_RANKS or world % layout.world_size:
        return 0
    return world // (layout.pp * layout.tp)


def _read(store: Reader, blob: Blob) -> bytes:
    if blob.length > _MAX_BYTES:
        raise InputError(f"A rank's is past the limit of {_MAX_BYTES >> 20} MiB.")
    return bytes(store.read(blob.path, blob.offset, blob.length, blob.version))


def _in_rank_file(store: Reader, path: str, files: Mapping[str, FileInfo]) -> bytes:
    """The file's state as an object of torch_dist. It is made afresh of plain values, so it names no class."""
    archive = torchzip.read_archive(store, path, files[path])
    records: list[tuple[str, bytes]] = []

    def array(value: Any) -> Any:
        if not isinstance(value, unpickle.Tensor):
            return _numpy_key(value)
        blob = archive.blob(value)
        if blob.strides or sum(len(data) for _, data in records) > _MAX_BYTES:
            raise InputError(_NOT_PLAIN)
        key = str(len(records))
        records.append((key, _read(store, blob)))
        return pickler.tensor(key, blob.dtype, blob.shape)

    saved = unpickle.fields(archive.value).get(KEY)
    if type(saved) is not list or not saved:
        raise InputError(f"{archive.name} has none.")
    state = as_builtins(saved, array)
    return torchzip.small_archive([state], records)


def _numpy_key(array: Any) -> list[int]:
    """The words of numpy's Mersenne Twister, which it takes as a list too."""
    if not unpickle.qualname(array).endswith("multiarray._reconstruct"):
        raise InputError(_NOT_PLAIN)
    match array.state:
        case (_, (int(count),), unpickle.Inert(state=(_, "<", *_)), _, bytes(data)) if len(data) == 4 * count:
            return list(struct.unpack(f"<{count}I", data))
    raise InputError(_NOT_PLAIN)
