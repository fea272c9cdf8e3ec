"""Make room in a target, and make a finished one visible to loaders."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from reshard.checkpoint.side_files import MANIFEST, Carried
from reshard.errors import InputError, StorageError
from reshard.formats.registry import is_entry_file
from reshard.planner.plan import Plan
from reshard.run import manifest, small_files
from reshard.run.commit import admit, journal
from reshard.run.commit.journal import Claim
from reshard.run.commit.stamps import stamp
from reshard.run.commit.state import TargetState
from reshard.sources.unpublished import JOURNAL, STAGING
from reshard.storage import Writer
from reshard.storage.parallel import for_each, overlapped

BATCH = 256  # deletions or renames between checks of the claim
HELD = ".held"  # ends the names of staged entry files, so that the staging folder never loads


def publish(plan: Plan, claim: Claim, record: Mapping[str, Any]) -> None:
    if claim.job.staged:
        # With every file stored before the seal, whoever comes next can finish the swap, and needs no source.
        staging = claim.target.child(STAGING[:-1])
        manifest.write(staging, record)
        small_files.write(staging, {path + HELD: data for path, data in plan.target.entry_files.items()})
        state = TargetState.at(claim.target)
        claim.check()
        admit.refuse_trained_run(state)
        admit.refuse_touched_weights(state, claim.job)
        claim.amend(sealed=True)
        _swap(claim)
    else:
        claim.amend(sealed=True)
        manifest.write(claim.target, record)
        for path, data in plan.target.entry_files.items():
            claim.check()
            claim.target.put(path, data)
    if not claim.target.remote:
        _leave_stamp(plan, claim, record)
    abort_strays(claim)
    claim.release()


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
    if not any(map(journal.is_ours, leftovers)):
        if state.manifest:
            raise InputError(f"{target.url} is a finished checkpoint, which clean leaves alone. Nothing was removed.")
        raise InputError(f"{target.url} holds no unfinished conversion. Nothing was removed.")
    if state.swapping:
        admit.refuse_cleaning_source(state, state.files.keys() - state.foreign)
    if settle(state) is not state:
        return 0, 0
    files, multipart = (state.job.files, state.job.multipart) if state.job else ([], [])
    job = journal.Job({}, files, multipart, replaces=state.published)
    if doomed := job.own & state.files.keys():
        admit.refuse_trained_run(state)
        admit.refuse_cleaning_source(state, doomed)
        admit.refuse_links_out(target, doomed)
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
    entries = job.staged[job.staged.index(MANIFEST) + 1 :]
    places = {path: STAGING + path + HELD * (path in entries) for path in job.staged}
    left = [path for path in job.staged if places[path] in present]
    if not left:
        return
    done = {*job.staged} - {*left}
    remove(claim, present.keys() & {*job.replaces} - {*job.kept} - done)

    def move(path: str) -> None:
        if not target.rename(places[path], path):
            small_files.write(target, {path: Carried(target, places[path], present[places[path]])})
        target.delete(places[path])

    body = left[: left.index(MANIFEST)] if MANIFEST in left else []
    for start in range(0, len(body), BATCH):
        claim.check()
        for_each(target, move, body[start : start + BATCH])
    for path in left[len(body) :]:
        claim.check()
        move(path)


def give_up_old(claim: Claim, present: Collection[str]) -> None:
    """Where the new checkpoint needs the old one's places. From here on its files are the job's, to remove."""
    job = claim.job
    state = TargetState.at(claim.target)
    claim.check()
    admit.refuse_touched_weights(state, job)
    _delete(claim, sorted(filter(is_entry_file, {*job.replaces} - {*job.kept} & {*present})))
    claim.amend(replaces=[], files=sorted({*job.files, *job.replaces}))


def remove(claim: Claim, paths: Collection[str]) -> None:
    """Delete these files, in an order that never leaves a checkpoint with holes."""
    _delete(claim, sorted(filter(is_entry_file, paths)))
    _delete(claim, [MANIFEST] * (MANIFEST in paths))  # it describes the checkpoint for as long as that loads
    _delete(claim, [path for path in paths if not is_entry_file(path) and path != MANIFEST])


def remove_files(claim: Claim, present: Iterable[str]) -> int:
    """Delete what the job has written, or inherited from an unfinished one."""
    own, probes = claim.job.own, STAGING + JOURNAL  # workers that join later look for those
    doomed = [path for path in present if path in own or (path.startswith(STAGING) and not path.startswith(probes))]
    remove(claim, doomed)
    return len(doomed)


def _delete(claim: Claim, paths: list[str]) -> None:
    for start in range(0, len(paths), BATCH):
        claim.check()
        for_each(claim.target, claim.target.delete, paths[start : start + BATCH])


def abort_uploads(claim: Claim, spared: Collection[tuple[str, str]] = ()) -> int:
    """Abort every upload to a recorded file. The store is asked, since a job can die before it records an id."""
    target = claim.target
    job = claim.job
    recorded = set(claim.job.files)
    uploads = {item for item in target.interrupted_writes() if item[0] in recorded or journal.is_ours(item[0])}
    for path, ids in zip(job.multipart, overlapped(target.open_uploads, job.multipart), strict=True):
        uploads.update((path, upload) for upload in ids)
    if uploads := uploads - {*spared}:
        claim.check()  # so none of them is a successor's
        for_each(target, lambda item: target.abort(*item), sorted(uploads))
    return len(uploads)


def abort_strays(claim: Claim, spared: Collection[tuple[str, str]] = ()) -> None:
    """Uploads whose ids were lost cost money but harm nothing, so being unable to list them does not stop a job."""
    try:
        abort_uploads(claim, spared)
    except journal.SupersededError:
        raise
    except StorageError as error:
        logging.getLogger("reshard").warning("Stray uploads may be left. %s", error)
