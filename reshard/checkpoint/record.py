"""What a checkpoint's reshard.json says of its weights."""

import contextlib
from typing import Any

from reshard.checkpoint.side_files import MANIFEST
from reshard.containers.documents import json_object
from reshard.containers.tracker import ITERATION_FOLDER
from reshard.errors import InputError, StorageError
from reshard.storage import Reader


def read_record(store: Reader, path: str) -> dict[str, object]:
    """One of our own JSON files. It is empty if absent or damaged, which is for the conversion to report."""
    try:
        return json_object(store.get(path) or b"{}", path)
    except InputError:
        return {}


def record_folder(weights: Reader) -> Reader:
    """Where a conversion puts the reshard.json of this folder of weights."""
    if ITERATION_FOLDER.fullmatch(weights.url.rpartition("/")[2]):
        return weights.child("..")
    return weights


def record_of(weights: Reader) -> dict[str, Any]:
    """The record of these weights. It is empty for a folder that it does not list, such as a later iteration."""
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        folder = record_folder(weights)
        record = read_record(folder, MANIFEST)
        prefix = "" if folder is weights else weights.url.rpartition("/")[2] + "/"
        paths = record.get("files")
        if isinstance(paths, list) and any(str(path).startswith(prefix) for path in paths):
            return record
    return {}


def accepted_before(weights: Reader) -> list[str]:
    """The gaps that the user accepted when reshard wrote these weights."""
    accepted = record_of(weights).get("accepted")
    return [str(name) for name in accepted] if isinstance(accepted, list) else []


def recorded_accepts(weights: Reader) -> list[str]:
    """The gaps that the user accepted when reshard wrote this checkpoint, or the first one of its run."""
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        accepted = read_record(record_folder(weights), MANIFEST).get("accepted")
        if isinstance(accepted, list):
            return [name for name in accepted if isinstance(name, str)]
    return []
