"""reshard.clean"""

from dataclasses import dataclass

from reshard.api.options import Location, StoreOptions
from reshard.api.results import Result
from reshard.api.sources import store_at
from reshard.errors import InputError
from reshard.run import safeguards
from reshard.run.commit import journal, publish
from reshard.run.found import Found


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
    if found.swapping:
        safeguards.refuse_cleaning_source(found, found.files.keys() - found.foreign)
    if publish.settle(found) is not found:
        return Cleaning(target.url, 0, 0)
    files, multipart = (found.job.files, found.job.multipart) if found.job else ([], [])
    job = journal.Job({}, files, multipart, replaces=found.published)
    if doomed := job.own & found.files.keys():
        safeguards.refuse_trained_run(found)
        safeguards.refuse_cleaning_source(found, doomed)
        safeguards.refuse_links_out(target, doomed)
    claim, present = found.claim(job)
    removed = publish.remove_files(claim, present)
    aborted = publish.abort_uploads(claim)
    claim.release()
    return Cleaning(target.url, removed, aborted)
