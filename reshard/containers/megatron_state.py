"""What a torch_dist checkpoint holds beside the model: its common state, and the state of its training."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.containers import dcp, torchzip, unpickle
from reshard.storage import FileInfo, Reader

COMMON = "common.pt"
COMMON_ITEM = "common_state/shard_0_1"  # where newer releases keep the same, as an object of the index
OPTIMIZER_KEY = re.compile(r"(chained_\d+\.)?optimizer\.")


class CommonState(NamedTuple):
    """What all ranks save alike, such as the run's `args` and its iteration."""

    archive: torchzip.Archive
    fields: dict[str, Any]


def read_common_state(store: Reader, files: Mapping[str, FileInfo], index: dcp.Index | None) -> CommonState | None:
    """The common state, if the checkpoint has one. With no `index`, that is read if it is needed."""
    if COMMON in files:
        archive = torchzip.read_archive(store, COMMON, files[COMMON])
        return CommonState(archive, unpickle.fields(archive.value))
    if index is None:
        index = dcp.read_index(store, files)
    if COMMON_ITEM not in index.objects:
        return None
    archive = dcp.read_object(store, index.objects[COMMON_ITEM])
    state = archive.value
    if isinstance(state, list) and state:  # Megatron wraps each of its objects in a list
        state = state[0]
    return CommonState(archive, unpickle.fields(state))


def is_training_state(key: str) -> bool:
    """Whether a key belongs to the optimizer, the random generators or the rerun machine."""
    return OPTIMIZER_KEY.match(key) is not None or key.startswith(("rng_state", "rerun_state"))
