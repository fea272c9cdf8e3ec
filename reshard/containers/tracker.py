"""Megatron's tracker: the file in a run's folder that names the latest iteration."""

import re

from reshard.errors import InputError
from reshard.storage import Reader
from reshard.text import decoded

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
ITERATION_FOLDER = re.compile(r"iter_\d+|release")
MAX_TRACKER_BYTES = 4096


def iteration_folder(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def iteration_of(folder: str) -> int | None:
    """The iteration that a folder holds, or None for a name that Megatron would never look for."""
    match = re.fullmatch(r"iter_([0-9]{7,18})", folder)
    if match is None:
        return None
    iteration = int(match[1])
    return iteration if iteration_folder(iteration) == folder else None


def parse_tracker(data: bytes, name: str) -> str:
    """The folder that a tracker's bytes name. `name` is the file's, for the message."""
    text = decoded(data[:MAX_TRACKER_BYTES]).strip()
    if text == RELEASE:
        return RELEASE
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"{name} holds {text[:40]!r}. Write an iteration number or 'release' in it.")
    return iteration_folder(int(text))


def tracked_folder(run: Reader) -> str | None:
    """The folder that a run's tracker names, or None if the run has no tracker."""
    data = run.first_bytes(TRACKER, MAX_TRACKER_BYTES)
    if data is None:
        return None
    return parse_tracker(data, run.name(TRACKER))
