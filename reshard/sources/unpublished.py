"""A target whose conversion has not published it. Its weights may look whole, so only our own records can tell."""

import contextlib
import os

from reshard import gaps
from reshard.checkpoint.record import read_record, record_folder
from reshard.checkpoint.side_files import MANIFEST
from reshard.containers.tracker import ITERATION_FOLDER, TRACKER, parse_tracker
from reshard.containers.unpickle import fields
from reshard.errors import InputError, StorageError
from reshard.storage import Reader, open_store

JOURNAL = ".reshard/"
STAGING = f"{JOURNAL}new/"  # holds the files of a checkpoint that is to replace a published one
CLAIM = "claim-"


def refuse_target(store: Reader, claimed: bool) -> None:
    """For a folder that has no entry files. `claimed` says whether its journal holds a claim."""
    if cause := _failure(store):
        raise InputError(
            f"{store.url} was not published, because the forward check failed: {cause}. To publish it "
            "all the same, run the same reshard convert command with --verify bytes "
            f"{gaps.accept_flags([gaps.FAILED_FORWARD_CHECK])}."
        )
    if claimed:
        raise unfinished(store)


def refuse_iteration(weights: Reader) -> None:
    """The same for an iteration's folder, whose records are in the folder above."""
    url = weights.url if weights.remote else os.path.realpath(weights.url)
    folder = url.rpartition("/")[2]
    if not ITERATION_FOLDER.fullmatch(folder):
        return
    run = (weights if url == weights.url else open_store(url)).child("..")
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        claims = sorted(name for name in run.child(JOURNAL[:-1]).files() if name.startswith(CLAIM))
        if (tracker := run.get(TRACKER)) is None:
            refuse_target(run, bool(claims))
        elif claims and parse_tracker(tracker, run.name(TRACKER)) != folder:  # it may be replacing the tracker's
            claim = read_record(run, JOURNAL + claims[-1])
            paths = claim.get("files") if not claim.get("sealed") else None
            if isinstance(paths, list) and any(str(path).startswith(f"{folder}/") for path in paths):
                raise unfinished(run)


def failed_checks(weights: Reader) -> list[str]:
    """A warning for a published checkpoint whose record holds a failure."""
    with contextlib.suppress(StorageError):
        run = record_folder(weights)
        if cause := _failure(run):
            return [f"{run.name(MANIFEST)} records a check that failed: {cause}."]
    return []


def _failure(store: Reader) -> str | None:
    verify = fields(read_record(store, MANIFEST).get("verify"))
    cause = str(fields(verify.get("first_mismatch")).get("message") or "no cause is recorded")
    return cause.rstrip(".") if verify.get("ok") is False else None


def unfinished(store: Reader) -> InputError:
    return InputError(
        f"{store.url} is an unfinished conversion. Run the same reshard convert command again to finish it."
    )
