"""Sharded safetensors, as NeMo Automodel saves them: each rank's files hold its chunks, with their offsets."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from operator import add
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.inventory import CoverError
from reshard.containers import safetensors
from reshard.containers.blob import Blob, whole_numbers
from reshard.containers.documents import read_json
from reshard.containers.sharded import Arrays, Sharded
from reshard.errors import InputError, some
from reshard.formats.format import Files
from reshard.formats.trainers.by_key import EMBEDDING, HEAD
from reshard.formats.trainers.save import TrainerSave
from reshard.pieces import Shape
from reshard.storage import Reader
from reshard.storage.parallel import for_each

FORMAT = "automodel"
_SHARD = re.compile(r"shard-[0-9]{5}-model-[0-9]+-of-[0-9]+\.safetensors")
_JOINED = ("consolidated/model.safetensors", "consolidated/model.safetensors.index.json")
_KEYS = ".hf_metadata/fqn_to_file_index_mapping.json"


class _PlacedChunk(NamedTuple):
    offsets: Shape
    blob: Blob


def detect(files: Files) -> bool:
    """Whether the folder has such shards. Where the trainer has joined them already, that folder is read instead."""
    if any(path in files for path in _JOINED):
        return False
    return any(map(_SHARD.fullmatch, files))


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    paths = sorted(filter(_SHARD.fullmatch, files))
    chunks = defaultdict[str, list[_PlacedChunk]](list)
    for of_one_file in for_each(store, lambda path: _chunks(store, path, files), paths):
        for key, chunk in of_one_file.items():
            chunks[key].append(chunk)
    arrays = {key: _joined(key, of_one_key, store) for key, of_one_key in chunks.items()}
    try:
        checkpoint = TrainerSave(FORMAT, store, files, reading).open(arrays)
        if not checkpoint.model.family_name:
            _require_whole(store, files, arrays, checkpoint.model.config)
    except CoverError as error:
        raise InputError(
            f"{error} This format does not record its ranks or shapes: see that no file is missing, such as "
            f"shard-{_first_absent_rank(paths):05d}-model-*.safetensors."
        ) from error
    return checkpoint


def _first_absent_rank(paths: list[str]) -> int:
    """The ranks count from 1."""
    present = {int(path.split("-")[1]) for path in paths}
    rank = 1
    while rank in present:
        rank += 1
    return rank


def _chunks(store: Reader, path: str, files: Files) -> dict[str, _PlacedChunk]:
    arrays, metadata = safetensors.read_header(store, path, files[path])
    try:
        places = json.loads(metadata["DCP_SHARDING_INFO"])
        return {key: _PlacedChunk(whole_numbers(places[key]["saved_offsets"]), blob) for key, blob in arrays.items()}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{store.name(path)} does not say where its shards belong. Copy it again.") from error


def _joined(key: str, chunks: list[_PlacedChunk], store: Reader) -> Sharded:
    """The array that these chunks make. Its shape is as far as they reach."""
    first = chunks[0].blob
    shape = (0,) * len(first.shape)
    for offsets, blob in chunks:
        if blob.dtype != first.dtype or len(offsets) != len(shape) or len(blob.shape) != len(shape):
            raise InputError(f"The shards of {key!r} in {store.url} differ in type or axes. Use the files of one save.")
        ends = map(add, offsets, blob.shape)  # an empty chunk starts at the end
        shape = tuple(map(max, shape, ends))
    return Sharded.of_chunks(first.dtype, shape, chunks)


def _require_whole(store: Reader, files: Files, arrays: Arrays, config: Mapping[str, Any]) -> None:
    """With no family to give the shapes, the tensors whose sizes any config states show whether a rank is lost."""
    if _KEYS in files:
        listed = read_json(store, _KEYS, files[_KEYS])
        absent = [key for key in listed if key not in arrays and key != HEAD]
        if absent:
            raise CoverError(f"{store.url} lacks {some(absent)}.")
    hidden = config.get("hidden_size")
    table_shapes = {array.shape for key, array in arrays.items() if EMBEDDING.fullmatch(key) or key == HEAD}
    has_norm = any(array.shape == (hidden,) for array in arrays.values())
    if table_shapes != {(config.get("vocab_size"), hidden)} or not has_norm:
        raise CoverError(
            f"{store.url} lacks an embedding and a norm of the config's vocab_size and hidden_size, so nothing shows "
            "that it is whole. Consolidate it with the trainer's own tool."
        )
