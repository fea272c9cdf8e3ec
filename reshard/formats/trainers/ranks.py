"""The files that a trainer's ranks write, one each."""

import re

from reshard.containers.documents import json_object
from reshard.errors import InputError, UnfinishedError, some
from reshard.formats.format import Files
from reshard.storage import Reader

VERL_RANK = re.compile(r"model_world_size_([1-9][0-9]{0,5})_rank_[0-9]{1,6}\.pt")
_VERL_SETTINGS = "fsdp_config.json"


def require_ranks(store: Reader, files: Files, paths: list[str]) -> list[str]:
    if missing := [path for path in paths if path not in files]:
        more = f", and {len(missing) - 1} more" * (len(missing) > 1)
        raise UnfinishedError(f"{store.name(missing[0])} is missing{more}. Copy the files of all {len(paths)} ranks.")
    return paths


def verl_paths(store: Reader, files: Files) -> list[str]:
    sizes = sorted({int(found[1]) for found in map(VERL_RANK.fullmatch, files) if found})
    if _VERL_SETTINGS in files:
        settings = json_object(store.read(_VERL_SETTINGS, 0, *files[_VERL_SETTINGS]), store.name(_VERL_SETTINGS))
        sizes = [size for size in sizes if size == settings.get("world_size")] or sizes
    if len(sizes) > 1:
        raise InputError(f"{store.url} holds saves from {some(map(str, sizes))} ranks. Move all but one away.")
    return require_ranks(store, files, [f"model_world_size_{sizes[0]}_rank_{rank}.pt" for rank in range(sizes[0])])
