"""A step of a verl run whose conversion has not published it. Its records are one or two folders above."""

import contextlib
from collections.abc import Mapping

from reshard.containers.tracker import TRACKER
from reshard.errors import StorageError
from reshard.formats.verl import folder
from reshard.sources.unpublished import CLAIM, JOURNAL, unfinished
from reshard.storage import FileInfo, Reader


def refuse_unfinished_step(weights: Reader, files: Mapping[str, FileInfo]) -> None:
    if folder.SETTINGS in files:  # it is written after the checks
        return
    if folder.is_in_a_step(weights.url):
        run = weights.child("..").child("..")
    elif folder.role_of(weights.url) == folder.IN_THE_STEP:
        run = weights.child("..")
    else:
        return
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        claimed = any(name.startswith(CLAIM) for name in run.child(JOURNAL.rstrip("/")).files())
        if claimed and run.first_bytes(TRACKER, 1) is None:
            raise unfinished(run)
