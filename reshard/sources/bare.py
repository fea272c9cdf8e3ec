"""Open files of weights by their keys alone, such as an adapter's, which are no model by themselves."""

import dataclasses
from collections.abc import Iterable

from reshard.checkpoint.checkpoint import Checkpoint, Limit
from reshard.checkpoint.side_files import SideFiles
from reshard.containers.blob import Blob
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.formats.hf import keyed
from reshard.formats.hf.files import read_arrays
from reshard.storage import Reader


def open_arrays(store: Reader, paths: Iterable[str], format: str) -> Checkpoint:
    files = store.files()
    arrays: dict[str, Blob] = {}
    for path in paths:
        if path not in files:
            raise InputError(f"{store.name(path)} is missing. Copy the whole folder.")
        arrays |= file_arrays(store, path, files[path])
    only = Limit([format], "These arrays are no model by themselves.")
    return dataclasses.replace(keyed.read(store, arrays, {}, SideFiles(), only), files=files)


def by_keys(checkpoint: Checkpoint) -> Checkpoint:
    """A Hugging Face checkpoint as it would open if it had no family."""
    store = checkpoint.store
    model = checkpoint.model
    only = Limit([checkpoint.format], "Its tensors go by their keys.")
    arrays = read_arrays(store, checkpoint.files)
    return dataclasses.replace(keyed.read(store, arrays, model.config, model.side_files, only), files=checkpoint.files)
