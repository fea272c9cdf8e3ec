"""Open a save of verl's: a state dict of DTensors for each rank."""

import functools

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED, STATE_DROPPED
from reshard.containers.dtensor import RankArrays, read_ranks
from reshard.containers.dtensor_writer import Mesh
from reshard.formats.format import Files
from reshard.formats.trainers.save import TrainerSave
from reshard.formats.trainers.state import Places, SavedState, places_of, saved_optimizer
from reshard.formats.verl import folder, order
from reshard.formats.verl.model import SavedModel, StateDictItem, items_of, parameters_of
from reshard.formats.verl.read_state import StateReader
from reshard.storage import Reader


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    paths = folder.model_paths(store, files)
    ranks = read_ranks(store, files, paths)
    dropped = {
        "ranks that only repeat other ranks' shards": ranks.spare,
        OPTIMIZER_DROPPED: [path for path in files if path.startswith(f"{folder.OPTIMIZER}_world_size_")],
        STATE_DROPPED: [path for path in files if path.startswith(f"{folder.EXTRA}_world_size_")],
    }
    save = TrainerSave(folder.FORMAT, store, files, reading, dropped)
    checkpoint = save.open(ranks.arrays)
    save.allow_own_format(checkpoint)
    has_adapter = bool(checkpoint.inline_adapter)
    world_size = len(paths)
    fsdp_size = ranks.mesh[-1] if ranks.mesh else world_size
    mesh = Mesh(world_size, fsdp_size, ranks.device)
    version = _version(store, files, ranks)
    cuts = {axes for axes in ranks.axes.values() if axes is not None}
    is_by_rows = cuts <= {(0,), (None, 0)}  # under HSDP, the mesh's first axis only repeats the shards

    def items() -> list[StateDictItem] | None:
        return None if has_adapter else _items(ranks, places_of(save.open, ranks.arrays))

    def read_state(places: Places) -> SavedState:
        return StateReader(store, files, mesh, parameters_of(_items(ranks, places))).read()

    role = folder.role_of(store.url)
    checkpoint.as_saved = SavedModel(functools.cache(items), version, mesh, role, is_by_rows)
    sizes = [files[path].size for path in folder.rank_paths(folder.OPTIMIZER, world_size) if path in files]
    if sizes:
        kind = f"fsdp{version}"
        checkpoint.optimizer = saved_optimizer(save.open, ranks.arrays, folder.TITLE, kind, sum(sizes), read_state)
    return checkpoint


def _version(store: Reader, files: Files, ranks: RankArrays) -> int:
    """FSDP's. Older saves do not say, and the two write the same model files, unless FSDP1 has one rank."""
    if not ranks.mesh:
        return 1
    return 1 if folder.saved_settings(store, files).get("FSDP_version") == 1 else 2


def _items(ranks: RankArrays, places: Places) -> list[StateDictItem]:
    """FSDP shards every parameter and no buffer, unless it is FSDP1 on one rank."""
    shapes = {key: array.shape for key, array in ranks.arrays.items()}
    if not ranks.mesh:
        return items_of(shapes, places, order.is_buffer)
    return items_of(shapes, places, lambda key: ranks.axes[key] is None)
