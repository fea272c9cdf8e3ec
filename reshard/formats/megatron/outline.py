"""What can be said of a Megatron checkpoint that does not record its architecture."""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.outline import Outline
from reshard.containers import dcp, unpickle
from reshard.containers.blob import Blob
from reshard.formats.megatron.args import read as saved
from reshard.formats.megatron.legacy import rank_files as rank_set
from reshard.formats.megatron.legacy import read as ranks_read
from reshard.formats.megatron.torch_dist import read as dist_read
from reshard.storage import FileInfo, Reader


def outline(store: Reader, files: dict[str, FileInfo]) -> Outline:
    if dcp.INDEX in files:
        index = dcp.read_index(store, files)
        held = (tensor.chunks for key, tensor in index.tensors.items() if dist_read.is_weight(key) and tensor.chunks)
        once = {chunks[0].blob: [chunk.blob for chunk in chunks] for chunks in held}  # a key can be an alias
        return _outline(dist_read.FORMAT, list(once.values()), dist_read.common_state(store, files, index))
    ranks = rank_set.read_files(store, files)
    arrays = [[blob] for file in ranks for chunk in (*file.chunks, file.tower) for blob in chunk.values()]
    return _outline(ranks_read.FORMAT, arrays, ranks[0].common)


def _outline(format: str, arrays: list[list[Blob]], common: Mapping[str, Any]) -> Outline:
    layout = saved.read_layout(unpickle.fields(common.get("args")))
    iteration = common.get("iteration")
    return Outline(format, arrays, layout, iteration if type(iteration) is int and iteration else None)
