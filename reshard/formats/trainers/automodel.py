"""Sharded safetensors, as NeMo Automodel saves them: each rank's files hold its chunks, with their offsets."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from operator import add
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.containers import safetensors
from reshard.containers.blob import Blob, whole_numbers
from reshard.containers.documents import json_object
from reshard.containers.sharded import Arrays, Sharded
from reshard.errors import InputError, some
from reshard.formats.format import Files
from reshard.formats.trainers.by_key import EMBEDDING, HEAD
from reshard.formats.trainers.common import Saved
from reshard.pieces import Shape
from reshard.storage import Reader
from reshard.storage.parallel import for_each

FORMAT = "automodel"
_SHARD = re.compile(r"shard-([0-9]{5})-model-[0-9]+-of-[0-9]+\.safetensors")
_KEYS = ".hf_metadata/fqn_to_file_index_mapping.json"


def detect(files: Files) -> bool:
    """Where the trainer has joined the shards already, that folder is read."""
    joined = any(f"consolidated/model.safetensors{end}" in files for end in ("", ".index.json"))
    return not joined and any(map(_SHARD.fullmatch, files))


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    ranks = {path: int(found[1]) for path in sorted(files) if (found := _SHARD.fullmatch(path))}
    chunks = defaultdict[str, list[tuple[Shape, Blob]]](list)
    for held in for_each(store, lambda path: _chunks(store, path, files), ranks):
        for key, chunk in held.items():
            chunks[key].append(chunk)
    arrays = {key: _joined(key, held, store) for key, held in chunks.items()}
    try:
        checkpoint = Saved(FORMAT, store, files, reading).open(arrays)
        if not checkpoint.model.family_name:
            _require_whole(store, files, arrays, checkpoint.model.config)
    except InputError as error:
        if type(error) is not InputError or not re.search(r"has the shape| lacks |is incomplete", str(error)):
            raise
        rank = min({*range(1, max(ranks.values()) + 2)} - {*ranks.values()})
        raise InputError(
            f"{error} This format does not record its ranks or shapes: see that no file is missing, such as "
            f"shard-{rank:05d}-model-*.safetensors."
        ) from error
    return checkpoint


def _chunks(store: Reader, path: str, files: Files) -> dict[str, tuple[Shape, Blob]]:
    arrays, metadata = safetensors.read_header(store, path, files[path])
    try:
        placed = json.loads(metadata["DCP_SHARDING_INFO"])
        return {key: (whole_numbers(placed[key]["saved_offsets"]), blob) for key, blob in arrays.items()}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{store.name(path)} does not say where its shards belong. Copy it again.") from error


def _joined(key: str, chunks: list[tuple[Shape, Blob]], store: Reader) -> Sharded:
    if len({(blob.dtype, axes) for offsets, blob in chunks for axes in (len(offsets), len(blob.shape))}) > 1:
        raise InputError(f"The shards of {key!r} in {store.url} differ in type or axes. Use the files of one save.")
    ends = (map(add, offsets, blob.shape) for offsets, blob in chunks)  # an empty chunk starts at the end
    return Sharded.of_chunks(chunks[0][1].dtype, tuple(map(max, zip(*ends, strict=True))), chunks)


def _require_whole(store: Reader, files: Files, arrays: Arrays, config: Mapping[str, Any]) -> None:
    """With no family to give the shapes, the tensors whose sizes any config states show whether a rank is lost."""
    listed = json_object(store.read(_KEYS, 0, *files[_KEYS]), store.name(_KEYS)) if _KEYS in files else {}
    if absent := [key for key in listed if key not in arrays and key != HEAD]:
        raise InputError(f"{store.url} lacks {some(absent)}.")
    tables = {array.shape for key, array in arrays.items() if EMBEDDING.fullmatch(key) or key == HEAD}
    wanted = config.get("vocab_size"), config.get("hidden_size")
    if tables != {wanted} or wanted[1:] not in {array.shape for array in arrays.values()}:
        raise InputError(
            f"{store.url} lacks an embedding and a norm of the config's vocab_size and hidden_size, so nothing shows "
            "that it is whole. Consolidate it with the trainer's own tool."
        )
