"""The files that a trainer's ranks write, one each."""

import re

from reshard.containers.documents import read_json
from reshard.errors import InputError, UnfinishedError, some
from reshard.formats.format import Files
from reshard.storage import Reader

VERL_RANK = re.compile(r"model_world_size_([1-9][0-9]{0,5})_rank_[0-9]{1,6}\.pt")
_VERL_SETTINGS = "fsdp_config.json"


def require_ranks(store: Reader, files: Files, paths: list[str]) -> list[str]:
    """These paths, once each is known to be there."""
    missing = [path for path in paths if path not in files]
    if not missing:
        return paths
    more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
    raise UnfinishedError(f"{store.name(missing[0])} is missing{more}. Copy the files of all {len(paths)} ranks.")


def has_verl_ranks(files: Files) -> bool:
    return any(map(VERL_RANK.fullmatch, files))


def verl_paths(store: Reader, files: Files) -> list[str]:
    """The file of each rank, in order. Where saves of several sizes lie together, verl's settings say which counts."""
    sizes = sorted({int(match[1]) for match in map(VERL_RANK.fullmatch, files) if match})
    if _VERL_SETTINGS in files:
        settings = read_json(store, _VERL_SETTINGS, files[_VERL_SETTINGS])
        sizes = [size for size in sizes if size == settings.get("world_size")] or sizes
    if len(sizes) > 1:
        raise InputError(f"{store.url} holds saves from {some(map(str, sizes))} ranks. Move all but one away.")
    world_size = sizes[0]
    return require_ranks(store, files, [f"model_world_size_{world_size}_rank_{rank}.pt" for rank in range(world_size)])
