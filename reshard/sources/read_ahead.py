"""Fetch together what opening a remote checkpoint would otherwise ask for one file after another."""

import contextlib

from reshard.checkpoint.side_files import SideFiles
from reshard.containers.safetensors import FIRST_READ
from reshard.containers.shard_index import ENTRY_FILES
from reshard.errors import ReshardError
from reshard.formats.format import Files
from reshard.storage import Reader
from reshard.storage.parallel import AT_ONCE, overlapped


def read_ahead(store: Reader, files: Files) -> None:
    """Leave the store holding its small side files, and the header of its weights if those are in one file."""
    if not store.remote:
        return
    small = [path for path in (*ENTRY_FILES, *SideFiles.among(store, files)) if _is_small(path, files)]
    paths = [path for path in files if path in ENTRY_FILES and path.endswith(".safetensors")] + small
    heads: dict[tuple[str, str | None], bytearray] = {}

    def fetch(path: str) -> None:
        size, version = files[path]
        with contextlib.suppress(ReshardError):  # whoever needs the file will meet it again
            heads[path, version] = store.read(path, 0, min(size, FIRST_READ), version)

    overlapped(fetch, list(dict.fromkeys(paths))[:AT_ONCE])
    store.heads = heads


def _is_small(path: str, files: Files) -> bool:
    return path in files and files[path].size <= FIRST_READ
