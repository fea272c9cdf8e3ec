"""What a checkpoint's reshard.json says of its weights, while they are still those that reshard wrote."""

import contextlib
from typing import Any

from reshard.checkpoint.side_files import MANIFEST
from reshard.errors import StorageError
from reshard.sources.unpublished import read_record, record_folder
from reshard.storage import Reader


def record_of(weights: Reader) -> dict[str, Any]:
    """Empty for a folder that the record does not list, such as a later iteration of the same run."""
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        above = record_folder(weights)
        record = read_record(above, MANIFEST)
        folder = "" if above is weights else weights.url.rpartition("/")[2] + "/"
        paths = record.get("files")
        if isinstance(paths, list) and any(str(path).startswith(folder) for path in paths):
            return record
    return {}


def accepted_before(weights: Reader) -> list[str]:
    """The gaps that the user accepted when reshard wrote these weights."""
    accepted = record_of(weights).get("accepted")
    return [str(name) for name in accepted] if isinstance(accepted, list) else []
