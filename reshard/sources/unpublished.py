"""A target whose conversion has not published it. Its weights may look whole, so only our own records can tell."""

import contextlib
import os
from collections.abc import Iterable, Mapping

from reshard import gap_names, gaps
from reshard.checkpoint.record import read_record, record_folder
from reshard.checkpoint.side_files import CONFIG, MANIFEST
from reshard.containers import dcp
from reshard.containers.tracker import ITERATION_FOLDER, TRACKER, tracked_folder
from reshard.containers.unpickle import fields
from reshard.errors import InputError, StorageError
from reshard.formats.nanotron.folder import MODEL_CONFIG
from reshard.storage import FileInfo, Reader, open_store

JOURNAL = ".reshard/"
STAGING = f"{JOURNAL}new/"  # holds the files of a checkpoint that is to replace a published one
CLAIM = "claim-"
_WRITTEN_LAST = {CONFIG, TRACKER, dcp.INDEX, MODEL_CONFIG}  # a lone model.safetensors is not among them


def has_journal(paths: Iterable[str]) -> bool:
    return any(path.startswith(JOURNAL) for path in paths)


def refuse_unpublished(store: Reader, files: Mapping[str, FileInfo]) -> None:
    """Refuse a conversion's target, or an iteration's folder in one, until it has the file that is written last."""
    if files.keys() & _WRITTEN_LAST:
        return
    claimed = any(path.startswith(JOURNAL + CLAIM) for path in files)
    if claimed or MANIFEST in files:
        _refuse_target(store, claimed)
    else:
        _refuse_iteration(store)


def _refuse_target(store: Reader, claimed: bool) -> None:
    """For a folder that has no entry files. `claimed` says whether its journal holds a claim."""
    if cause := _failure(store):
        refusal = f"{store.url} was not published, because the forward check failed: {cause}."
        if "guess" in read_record(store, MANIFEST):
            raise InputError(f"{refusal} Its family was a guess, so it is another model than its source.")
        raise InputError(
            f"{refusal} To publish it all the same, run the same reshard convert command with --verify bytes "
            f"{gaps.accept_flags([gap_names.FAILED_FORWARD_CHECK])}."
        )
    if claimed:
        raise unfinished(store)


def _refuse_iteration(weights: Reader) -> None:
    """The same for an iteration's folder, whose records are in the folder above."""
    url = weights.url if weights.remote else os.path.realpath(weights.url)
    folder = url.rpartition("/")[2]
    if not ITERATION_FOLDER.fullmatch(folder):
        return
    if url != weights.url:  # it was reached through a link
        weights = open_store(url)
    run = weights.child("..")
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        claims = sorted(name for name in run.child(JOURNAL.rstrip("/")).files() if name.startswith(CLAIM))
        if run.first_bytes(TRACKER, 1) is None:
            _refuse_target(run, bool(claims))
        elif claims and tracked_folder(run) != folder and _is_being_written(run, claims[-1], folder):
            raise unfinished(run)  # it is to replace the tracker's


def _is_being_written(run: Reader, claim: str, folder: str) -> bool:
    """Whether this claim is of a job that has not ended, and that writes in this folder."""
    job = read_record(run, JOURNAL + claim)
    paths = job.get("files")
    if job.get("sealed") or not isinstance(paths, list):
        return False
    return any(str(path).startswith(f"{folder}/") for path in paths)


def failed_checks(weights: Reader) -> list[str]:
    """A warning for a published checkpoint whose record holds a failure."""
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        folder = record_folder(weights)
        if cause := _failure(folder):
            return [f"{folder.name(MANIFEST)} records a check that failed: {cause}."]
    return []


def _failure(store: Reader) -> str | None:
    """The cause of the failed check that the folder's record holds, if it holds one."""
    verify = fields(read_record(store, MANIFEST).get("verify"))
    if verify.get("ok") is not False:
        return None
    cause = fields(verify.get("first_mismatch")).get("message") or "no cause is recorded"
    return str(cause).rstrip(".")


def unfinished(store: Reader) -> InputError:
    return InputError(
        f"{store.url} is an unfinished conversion. Run the same reshard convert command again to finish it."
    )
