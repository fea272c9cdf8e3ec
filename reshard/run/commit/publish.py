"""Make room in a target, and make a finished one visible to loaders."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from reshard.checkpoint.side_files import MANIFEST, Carried
from reshard.errors import InputError, StorageError
from reshard.formats.registry import is_entry_file
from reshard.planner.plan import Plan
from reshard.run import manifest, small_files
from reshard.run.commit import admit, journal, overlap
from reshard.run.commit.journal import Claim, Claimed
from reshard.run.commit.stamps import stamp
from reshard.run.commit.state import TargetState
from reshard.sources.unpublished import JOURNAL, STAGING
from reshard.storage import Writer
from reshard.storage.parallel import for_each, overlapped

BATCH = 256  # deletions or renames between checks of the claim
HELD = ".held"  # ends the names of staged entry files, so that the staging folder never loads


def staging_folder(target: Writer) -> Writer:
    return target.child(STAGING.removesuffix("/"))


def publish(plan: Plan, claim: Claim, record: Mapping[str, Any]) -> None:
    """Make the checkpoint load, with this manifest, and give up the claim. That must just have been checked."""
    if claim.job.staged:
        _publish_over_old(plan, claim, record)
    else:
        _publish_in_place(plan, claim, record)
    if not claim.target.remote:
        _leave_stamp(plan, claim, record)
    abort_strays(claim)
    claim.release()


def _publish_in_place(plan: Plan, claim: Claim, record: Mapping[str, Any]) -> None:
    claim.amend_unchecked(sealed=True)
    manifest.write(claim.target, record)
    for path, data in plan.target.entry_files.items():
        claim.check()
        claim.target.put(path, data)


def _publish_over_old(plan: Plan, claim: Claim, record: Mapping[str, Any]) -> None:
    # With every file stored before the seal, whoever comes next can finish the swap, and needs no source.
    staging = staging_folder(claim.target)
    manifest.write(staging, record)
    small_files.write(staging, {path + HELD: data for path, data in plan.target.entry_files.items()})
    state = TargetState.at(claim.target)
    claim.check()
    admit.refuse_trained_run(state)
    admit.refuse_touched_weights(state, claim.job)
    claim.amend(sealed=True)
    _swap(claim)


def _leave_stamp(plan: Plan, claim: Claim, record: Mapping[str, Any]) -> None:
    """Let a later --overwrite see that nobody has touched the weights. A rename changes it, so it is taken last."""
    target = claim.target
    note = stamp(target.files(), plan.sizes)
    target.annotate(MANIFEST, note)
    # In the file it makes reshard.json differ from run to run, so it goes there only if nothing else can tell.
    if target.annotation(MANIFEST) != note and not manifest.has_digests(record):
        claim.check()
        manifest.write(target, {**record, "stamp": note})


def settle(state: TargetState) -> TargetState:
    """Finish the publishing of a job that had passed its checks, and then died."""
    if not (state.job and state.job.sealed and state.published):
        return state
    if state.swapping:
        admit.refuse_trained_run(state)
    claim, _ = state.claim(state.job)
    if MANIFEST in claim.job.staged:
        _swap(claim)
    abort_strays(claim)
    claim.release()
    return TargetState.at(state.target)


def clean(target: Writer) -> tuple[int, int]:
    """Remove an unfinished job. Returns how many files and open uploads went."""
    state = TargetState.at(target)
    leftovers = [*state.files, *(path for path, _ in target.interrupted_writes())]
    if not any(map(journal.is_journal_file, leftovers)):
        if state.manifest:
            raise InputError(f"{target.url} is a finished checkpoint, which clean leaves alone. Nothing was removed.")
        raise InputError(f"{target.url} holds no unfinished conversion. Nothing was removed.")
    if state.swapping:
        overlap.refuse_cleaning_source(state, state.removable)
    if settle(state) is not state:
        return 0, 0
    earlier = state.job or Claimed({}, [], [])
    job = Claimed({}, earlier.files, earlier.multipart, replaces=state.published)
    if doomed := job.removable & state.files.keys():
        admit.refuse_trained_run(state)
        overlap.refuse_cleaning_source(state, doomed)
        overlap.refuse_links_out(target, doomed)
    claim, present = state.claim(job)
    removed = remove_files(claim, present)
    aborted = abort_uploads(claim)
    removed += remove_files(claim, target.files())  # those that a running job has finished meanwhile
    claim.release()
    return removed, aborted


def _swap(claim: Claim) -> None:
    """Put the staged files in place of the old checkpoint. It can be done again from any point."""
    target = claim.target
    job = claim.job
    present = target.files()
    places = _staged_places(job)
    waiting = [path for path in job.staged if places[path] in present]
    if not waiting:
        return
    moved = set(job.staged).difference(waiting)
    remove(claim, (job.superseded & present.keys()) - moved)

    def move(path: str) -> None:
        if not target.rename(places[path], path):
            small_files.write(target, {path: Carried(target, places[path], present[places[path]])})
        target.delete(places[path])

    # What comes before the manifest moves in any order. The manifest and the entry files follow one by one.
    unordered = waiting.index(MANIFEST) if MANIFEST in waiting else 0
    _in_batches(claim, move, waiting[:unordered])
    for path in waiting[unordered:]:
        claim.check()
        move(path)


def _staged_places(job: Claimed) -> dict[str, str]:
    """Where each staged file waits. Those after the manifest are the entry files."""
    places = {path: STAGING + path for path in job.staged}
    for path in job.staged[job.staged.index(MANIFEST) + 1 :]:
        places[path] += HELD
    return places


def give_up_old(claim: Claim, present: Collection[str]) -> None:
    """Unpublish the old checkpoint, where the new one needs its places. Its files become the job's, to remove."""
    job = claim.job
    state = TargetState.at(claim.target)
    claim.check()
    admit.refuse_touched_weights(state, job)
    _delete(claim, sorted(filter(is_entry_file, job.superseded.intersection(present))))
    claim.amend(replaces=[], files=sorted({*job.files, *job.replaces}))


def remove(claim: Claim, paths: Collection[str]) -> None:
    """Delete these files, in an order that never leaves a checkpoint with holes."""
    _delete(claim, sorted(filter(is_entry_file, paths)))
    if MANIFEST in paths:  # it describes the checkpoint for as long as that loads
        _delete(claim, [MANIFEST])
    _delete(claim, [path for path in paths if not is_entry_file(path) and path != MANIFEST])


def remove_files(claim: Claim, present: Iterable[str]) -> int:
    """Delete what the job has written, or inherited from an unfinished one."""
    removable = claim.job.removable
    doomed = [path for path in present if path in removable or _is_staged(path)]
    remove(claim, doomed)
    return len(doomed)


def _is_staged(path: str) -> bool:
    """The probes in the staging folder are not, since workers that join later look for those."""
    return path.startswith(STAGING) and not path.startswith(STAGING + JOURNAL)


def _delete(claim: Claim, paths: list[str]) -> None:
    _in_batches(claim, claim.target.delete, paths)


def _in_batches(claim: Claim, change: Callable[[str], None], paths: list[str]) -> None:
    for start in range(0, len(paths), BATCH):
        claim.check()
        for_each(claim.target, change, paths[start : start + BATCH])


def abort_uploads(claim: Claim, spared: Collection[tuple[str, str]] = ()) -> int:
    """Abort every upload to a recorded file. The store is asked, since a job can die before it records an id."""
    target = claim.target
    job = claim.job
    recorded = set(job.files)
    uploads = set()
    for path, upload in target.interrupted_writes():
        if path in recorded or journal.is_journal_file(path):
            uploads.add((path, upload))
    for path, ids in zip(job.multipart, overlapped(target.open_uploads, job.multipart), strict=True):
        uploads.update((path, upload) for upload in ids)
    uploads.difference_update(spared)
    if uploads:
        claim.check()  # so none of them is a successor's
        for_each(target, lambda path_and_id: target.abort(*path_and_id), sorted(uploads))
    return len(uploads)


def abort_strays(claim: Claim, spared: Collection[tuple[str, str]] = ()) -> None:
    """Uploads whose ids were lost cost money but harm nothing, so being unable to list them does not stop a job."""
    try:
        abort_uploads(claim, spared)
    except journal.SupersededError:
        raise
    except StorageError as error:
        logging.getLogger("reshard").warning("Stray uploads may be left. %s", error)
