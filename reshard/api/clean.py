"""reshard.clean"""

import dataclasses
from dataclasses import dataclass

from reshard.api.options import Location, StoreOptions
from reshard.api.results import Result
from reshard.api.sources import store_at
from reshard.errors import InputError
from reshard.run import journal, publish
from reshard.run.admission import Found


@dataclass(frozen=True)
class Cleaning(Result):
    target: str
    removed_files: int
    aborted_uploads: int


def clean(dst: Location, *, dst_options: StoreOptions = None) -> Cleaning:
    """Remove an unfinished conversion and its open uploads. A job that is still running there stops."""
    target = store_at(dst, dst_options, "target")
    found = Found.at(target)
    leftovers = [*found.files, *(path for path, _ in target.interrupted_writes())]
    if not any(map(journal.is_ours, leftovers)):
        if found.manifest:
            raise InputError(f"{target.url} is a finished checkpoint, which clean leaves alone. Nothing was removed.")
        raise InputError(f"{target.url} holds no unfinished conversion. Nothing was removed.")
    job = found.job or journal.Job({}, "", [], [])
    # A job that died while removing its journal has left a whole checkpoint.
    published = (
        job.sealed and found.manifest is not None and all(path in found.files for path in found.manifest["files"])
    )
    claim, present = found.claim(job if published else dataclasses.replace(job, identity={}, sealed=False))
    removed = 0 if published else publish.remove_files(claim, present)
    aborted = publish.abort_uploads(claim)
    claim.release()
    return Cleaning(target.url, removed, aborted)
