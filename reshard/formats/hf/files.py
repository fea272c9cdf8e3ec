"""Which files of a Hugging Face folder hold the weights, and the arrays in them."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from reshard import gap_names
from reshard.containers.blob import Blob
from reshard.containers.shard_index import ENTRY_FILES, INDEX, NAMED_ENTRY, SINGLE, read_weight_map, shard_paths
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError, some
from reshard.gaps import Gap
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each

FORMAT = "hf"
BIN_SHARD = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_NUMBERED = re.compile(r"((?:pytorch_)?model[^/]*?)-[0-9]+-of-([0-9]{1,9})\.(safetensors|bin)")
_UNNUMBERED = re.compile(r"(?!.*-of-)(model[^/]*\.safetensors|pytorch_model\.bin)")
OF_MTP = re.compile(r"(model[-_.])?(mtp|nextn)[^/]*\.safetensors")
REINDEX = f"put their own {INDEX} there, or write one as docs/formats.md shows."


def holds_weights(files: Mapping[str, FileInfo]) -> bool:
    return any(path in ENTRY_FILES or _SHARD.fullmatch(path) for path in files)


def entry_file(store: Reader, files: Mapping[str, FileInfo]) -> str | None:
    """The file that a loader starts from. An index that lists model.safetensors has added shards to that."""
    if SINGLE in files and INDEX in files:
        shards = indexed_files(store, INDEX, files[INDEX])
        if SINGLE in shards and shards <= files.keys():
            return INDEX
    return next((name for name in ENTRY_FILES if name in files), None)


def require_usual_entry(store: Reader, files: Mapping[str, FileInfo], config: Mapping[str, Any]) -> None:
    """Refuse a folder whose config has transformers open other weights than those that are read here."""
    named = str(config.get(NAMED_ENTRY))
    if named in files and named != entry_file(store, files):
        raise InputError(
            f"The config of {store.url} sets {NAMED_ENTRY} to {named!r}, which reshard does not follow. Remove that "
            f"key, and keep only the weights that you want, as {SINGLE} or under {INDEX}."
        )


def indexed_files(store: Reader, path: str, info: FileInfo) -> set[str]:
    """The files that an index names. A damaged one names none."""
    try:
        weight_map = read_weight_map(store, path, info)
    except InputError:
        return set()
    return set(weight_map.values())


def read_arrays(store: Reader, files: Mapping[str, FileInfo]) -> dict[str, Blob]:
    """Every array of the model by its key, from the headers of its files."""
    entry = entry_file(store, files)
    if entry is None:
        message = f"{store.name(INDEX)} is missing, so the download or conversion did not finish. Finish it."
        if others := _other_save(files):
            message += f" If {some(others)} are whole, {REINDEX}"
        raise InputError(message)
    if entry.endswith(".json"):
        return _indexed_arrays(store, files, entry)
    return file_arrays(store, entry, files[entry])


def _indexed_arrays(store: Reader, files: Mapping[str, FileInfo], index: str) -> dict[str, Blob]:
    where = store.name(index)
    weight_map = read_weight_map(store, index, files[index])
    shards = shard_paths(weight_map, where)
    _require_shards(store, files, index, shards)
    arrays: dict[str, Blob] = {}
    for in_shard in for_each(store, lambda path: file_arrays(store, path, files[path]), shards):
        if twice := in_shard.keys() & arrays.keys():
            raise InputError(f"Two shards in {store.url} hold {some(sorted(twice))}. Download the model again.")
        arrays |= in_shard
    if absent := [key for key in weight_map if key not in arrays]:
        raise InputError(
            f"{where} is stale, or from another save: it lists {some(absent)}, which no shard holds. "
            f"If the shards are right, {REINDEX}"
        )
    return arrays


def _require_shards(store: Reader, files: Mapping[str, FileInfo], index: str, shards: list[str]) -> None:
    """Refuse an index whose shards are not all there, and say if it seems to be of another save."""
    missing = [path for path in shards if path not in files]
    if not missing:
        return
    others = _other_save(files.keys() - set(shards))
    if others and len(missing) == len(shards):
        remedy = "remove the index." if others[0].endswith(".bin") and index == INDEX else REINDEX
        raise InputError(
            f"{store.name(index)} is stale: it names {some(shards)}, but the folder's weights are {some(others)}. "
            f"If those are the weights that you want, {remedy}"
        )
    message = f"{store.name(index)} names {some(missing)}, missing from the folder. Finish the download."
    if others:
        message += f" If the weights are {some(others)}, the index is stale: {REINDEX}"
    raise InputError(message)


def listed_keys(store: Reader) -> Collection[str]:
    """The keys of a model whose weights need not be there: from its index, or else from its one file."""
    files = store.files()
    if INDEX in files and SINGLE not in files:
        return read_weight_map(store, INDEX, files[INDEX])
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
        gap_names.TWO_SAVES,
        f"{where} holds two saves, and either may be the newer: {some(unread)} would not be read. Move one save away. "
        f"To keep shards that no index names, {REINDEX}",
    )


def _other_save(files: Collection[str]) -> list[str]:
    """A whole set of weights, by the files' names alone."""
    sets: dict[tuple[str, int, str], list[str]] = {}
    for path in sorted(files):
        if match := _NUMBERED.fullmatch(path):
            stem, count, extension = match.groups()
            sets.setdefault((stem, int(count), extension), []).append(path)
    for (_, total, _), paths in sets.items():
        if len(paths) >= total:
            return paths
    return [path for path in sorted(files) if _UNNUMBERED.fullmatch(path)]
