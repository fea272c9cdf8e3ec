"""Make room in a target, and make a finished one visible to loaders."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from reshard.errors import StorageError
from reshard.formats.detect import is_entry_file
from reshard.formats.side_files import MANIFEST
from reshard.planner.plan import Plan
from reshard.run import journal, manifest
from reshard.run.journal import Claim
from reshard.storage.parallel import for_each, overlapped

BATCH = 256  # deletions between checks of the claim


def publish(plan: Plan, claim: Claim, record: Mapping[str, Any]) -> None:
    claim.amend(sealed=True)
    manifest.write(claim.target, record)
    for path, data in plan.target.entry_files.items():
        claim.check()
        claim.target.put(path, data)
    abort_strays(claim)
    claim.release()


def withdraw(claim: Claim, present: Iterable[str]) -> None:
    """Delete the files that make the target look like a checkpoint."""
    recorded = set(present) & set(claim.job.files)
    _delete(claim, sorted(filter(is_entry_file, recorded)))
    _delete(claim, list(recorded & {MANIFEST}))  # it describes the checkpoint for as long as that loads


def remove_files(claim: Claim, present: Iterable[str]) -> int:
    """Delete what the claim records, in an order that never leaves a checkpoint with holes."""
    doomed = set(present) & set(claim.job.files)
    withdraw(claim, doomed)
    _delete(claim, [path for path in doomed if not _announces(path)])
    return len(doomed)


def _announces(path: str) -> bool:
    return is_entry_file(path) or path == MANIFEST


def _delete(claim: Claim, paths: list[str]) -> None:
    for start in range(0, len(paths), BATCH):
        claim.check()
        for_each(claim.target, claim.target.delete, paths[start : start + BATCH])


def abort_uploads(claim: Claim) -> int:
    """Abort every upload to a recorded file. The store is asked, since a job can die before it records an id."""
    target, job, recorded = claim.target, claim.job, set(claim.job.files)
    uploads = {item for item in target.interrupted_writes() if item[0] in recorded or journal.is_ours(item[0])}
    for path, found in zip(job.multipart, overlapped(target.open_uploads, job.multipart), strict=True):
        uploads.update((path, upload) for upload in found)
    if uploads:
        claim.check()  # so none of them is a successor's
        for_each(target, lambda item: target.abort(*item), sorted(uploads))
    return len(uploads)


def abort_strays(claim: Claim) -> None:
    """Uploads whose ids were lost cost money but harm nothing, so being unable to list them does not stop a job."""
    try:
        abort_uploads(claim)
    except journal.SupersededError:
        raise
    except StorageError as error:
        logging.getLogger("reshard").warning("Stray uploads may be left. %s", error)
