"""reshard.clean"""

from dataclasses import dataclass

from reshard.api.options import Location, StoreOptions
from reshard.api.results import Result
from reshard.api.sources import store_at
from reshard.errors import InputError
from reshard.run import journal, publish


@dataclass(frozen=True)
class Cleaning(Result):
    target: str
    removed_files: int
    aborted_uploads: int


def clean(dst: Location, *, dst_options: StoreOptions = None) -> Cleaning:
    """Remove an unfinished conversion and its open uploads."""
    target = store_at(dst, dst_options, "target")
    record = journal.read(target)
    if record is None:
        raise InputError(f"{target.url} holds no unfinished conversion. Nothing was removed.")
    for path, upload in record["uploads"].items():
        target.abort(path, upload)
    present = target.files().keys() & set(record["files"])
    publish.remove(target, present)
    journal.remove(target)
    return Cleaning(target.url, len(present), len(record["uploads"]))
