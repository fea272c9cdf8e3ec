"""Which files of a Hugging Face folder hold the weights, and the arrays in them."""

import re
from collections.abc import Collection, Iterable, Mapping

from reshard.containers.blob import Blob
from reshard.containers.documents import json_object
from reshard.containers.state_dict import file_arrays
from reshard.containers.unpickle import fields
from reshard.errors import InputError, some
from reshard.gaps import Gap
from reshard.storage import FileInfo, Reader, safe_path
from reshard.storage.parallel import for_each

FORMAT = "hf"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
BIN_INDEX = "pytorch_model.bin.index.json"
ENTRY_FILES = (SINGLE, INDEX, "pytorch_model.bin", BIN_INDEX)  # as transformers prefers them
BIN_SHARD = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_NUMBERED = re.compile(r"((?:pytorch_)?model[^/]*?)-[0-9]+-of-([0-9]{1,9})\.(safetensors|bin)")
_UNNUMBERED = re.compile(r"(?!.*-of-)(model[^/]*\.safetensors|pytorch_model\.bin)")
OF_MTP = re.compile(r"(model[-_.])?(mtp|nextn)[^/]*\.safetensors")
REINDEX = f"put their own {INDEX} there, or write one as docs/formats.md shows."
TWO_SAVES = "two_saves"  # the name of a gap


def holds_weights(files: Mapping[str, FileInfo]) -> bool:
    return any(path in ENTRY_FILES or _SHARD.fullmatch(path) for path in files)


def entry_file(store: Reader, files: Mapping[str, FileInfo]) -> str | None:
    """The one that a loader starts from. An index that lists model.safetensors has added shards to that."""
    if SINGLE in files and INDEX in files:
        shards = indexed_files(store, INDEX, files[INDEX])
        if SINGLE in shards and shards <= files.keys():
            return INDEX
    return next((name for name in ENTRY_FILES if name in files), None)


def indexed_files(store: Reader, path: str, info: FileInfo) -> set[str]:
    """The files that an index names. A damaged one names none."""
    try:
        index = json_object(store.read(path, 0, *info), store.name(path))
    except InputError:
        return set()
    return set(map(str, fields(index.get("weight_map")).values()))


def read_arrays(store: Reader, files: Mapping[str, FileInfo]) -> dict[str, Blob]:
    entry = entry_file(store, files)
    if entry is None:
        whole = f" If {some(found)} are whole, {REINDEX}" if (found := _other_save(files)) else ""
        raise InputError(
            f"{store.name(INDEX)} is missing, so the download or conversion did not finish. Finish it.{whole}"
        )
    if not entry.endswith(".json"):
        return file_arrays(store, entry, files[entry])
    weight_map = json_object(store.read(entry, 0, *files[entry]), store.name(entry)).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(path, str) for path in weight_map.values()):
        raise InputError(f"{store.name(entry)} has no usable weight_map. Copy or download it again.")
    shards = sorted(safe_path(path, store.name(entry)) for path in set(weight_map.values()))
    if missing := [path for path in shards if path not in files]:
        others = _other_save(files.keys() - set(shards))
        if others and len(missing) == len(shards):
            raise _stale(store, entry, shards, others)
        doubt = f" If the weights are {some(others)}, the index is stale: {REINDEX}" if others else ""
        raise InputError(
            f"{store.name(entry)} names {some(missing)}, missing from the folder. Finish the download.{doubt}"
        )
    arrays: dict[str, Blob] = {}
    for held in for_each(store, lambda path: file_arrays(store, path, files[path]), shards):
        if twice := held.keys() & arrays.keys():
            raise InputError(f"Two shards in {store.url} hold {some(sorted(twice))}. Download the model again.")
        arrays |= held
    if absent := [key for key in weight_map if key not in arrays]:
        raise InputError(
            f"{store.name(entry)} is stale, or from another save: it lists {some(absent)}, which no shard holds. "
            f"If the shards are right, {REINDEX}"
        )
    return arrays


def listed_keys(store: Reader) -> Collection[str]:
    """Those of a model whose weights need not be there: from its index, or else from its one file."""
    files = store.files()
    if INDEX in files and SINGLE not in files:
        return fields(json_object(store.read(INDEX, 0, *files[INDEX]), store.name(INDEX)).get("weight_map"))
    return file_arrays(store, SINGLE, files[SINGLE]) if SINGLE in files else ()


def omitted_mtp(store: Reader, files: Mapping[str, FileInfo], read: Collection[str]) -> dict[str, Blob]:
    """The arrays in files that are named for MTP, and that are not among those `read`."""
    arrays: dict[str, Blob] = {}
    for path in sorted(files):
        if OF_MTP.fullmatch(path) and path not in read:
            arrays |= file_arrays(store, path, files[path])
    return arrays


def two_saves(where: str, unread: Iterable[str]) -> Gap:
    return Gap(
        TWO_SAVES,
        f"{where} holds two saves, and either may be the newer: {some(unread)} would not be read. Move one save away. "
        f"To keep shards that no index names, {REINDEX}",
    )


def _other_save(files: Collection[str]) -> list[str]:
    """A whole set of weights, by the files' names alone."""
    sets: dict[tuple[str, int, str], list[str]] = {}
    for path in sorted(files):
        if found := _NUMBERED.fullmatch(path):
            sets.setdefault((found[1], int(found[2]), found[3]), []).append(path)
    whole = (paths for (_, count, _), paths in sets.items() if len(paths) >= count)
    return next(whole, [path for path in sorted(files) if _UNNUMBERED.fullmatch(path)])


def _stale(store: Reader, entry: str, named: list[str], held: list[str]) -> InputError:
    remedy = "remove the index." if held[0].endswith(".bin") and entry == INDEX else REINDEX
    return InputError(
        f"{store.name(entry)} is stale: it names {some(named)}, but the folder's weights are {some(held)}. "
        f"If those are the weights that you want, {remedy}"
    )
