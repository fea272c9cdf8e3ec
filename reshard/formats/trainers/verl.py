"""verl's FSDP backend: a state dict of DTensors for each rank."""

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED, STATE_DROPPED
from reshard.containers.dtensor import read_ranks
from reshard.formats.format import Files
from reshard.formats.trainers.ranks import verl_paths
from reshard.formats.trainers.save import TrainerSave
from reshard.storage import Reader

FORMAT = "verl"


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    ranks = read_ranks(store, files, verl_paths(store, files))
    dropped = {
        "ranks that only repeat other ranks' shards": ranks.spare,
        OPTIMIZER_DROPPED: [path for path in files if path.startswith("optim_world_size_")],
        STATE_DROPPED: [path for path in files if path.startswith("extra_state_world_size_")],
    }
    return TrainerSave(FORMAT, store, files, reading, dropped).open(ranks.arrays)
