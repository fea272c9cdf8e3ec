"""The files in which trainers name the latest step of a run."""

import re
from collections.abc import Callable
from typing import NamedTuple

from reshard.containers.megatron_state import COMMON
from reshard.containers.tracker import MAX_TRACKER_BYTES, TRACKER, iteration_folder, parse_tracker
from reshard.formats.deepspeed import files as deepspeed
from reshard.formats.format import Files
from reshard.formats.nanotron import folder as nanotron
from reshard.formats.trainers.folder import step_number
from reshard.storage import Reader
from reshard.text import decoded

# Megatron's and verl's, DeepSpeed's, SkyRL's, Automodel's and nanotron's. The first that a folder has decides.
TRACKERS = (TRACKER, *deepspeed.TRACKERS, "latest_ckpt_global_step.txt", "LATEST.txt", nanotron.TRACKER)
LINK = "LATEST"  # Automodel's tracker, where the disk has links
ITERATION_FLAG = "--iteration"


class NamedStep(NamedTuple):
    """The step that a tracker names, or the user."""

    by: str  # the tracker's file, or the flag
    number: int | None
    folder: str = ""  # where it is named by its folder

    def is_in(self, folder: str) -> bool:
        return folder == self.folder or (self.number is not None and self.number == step_number(folder))

    def __str__(self) -> str:
        return repr(self.folder[:80]) if self.number is None else f"step {self.number}"


class StepFolders(NamedTuple):
    """For a trainer whose folders follow from the step, so that one is found without listing the whole run."""

    tracker: str
    name_of: Callable[[int], str]
    holds_a_save: Callable[[Files], bool]


# These trainers' loaders look only where the tracker points, so such a folder outranks any weights beside it.
STEP_FOLDERS = (
    # ms-swift leaves a common.pt alone there when it saves Hugging Face weights.
    StepFolders(TRACKER, iteration_folder, lambda files: bool(files.keys() - {COMMON})),
    StepFolders(nanotron.TRACKER, str, lambda files: nanotron.MODEL_CONFIG in files),
)


def parse_step(store: Reader, tracker: str, data: bytes) -> NamedStep:
    """What a tracker's bytes name: a step's number, or its folder."""
    if tracker == TRACKER:
        folder = parse_tracker(data, store.name(tracker))
        return NamedStep(tracker, step_number(folder), folder)
    text = decoded(data[:MAX_TRACKER_BYTES]).strip()
    number = int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
    return NamedStep(tracker, number, text)


def read_step(store: Reader, files: Files, tracker: str) -> NamedStep:
    """What one of the listed files names."""
    size = min(files[tracker].size, MAX_TRACKER_BYTES)
    return parse_step(store, tracker, bytes(store.read(tracker, 0, size)))


def tracked_step(store: Reader, files: Files) -> NamedStep | None:
    """What the folder's tracker names, if it has one."""
    for tracker in TRACKERS:
        if tracker in files:
            return read_step(store, files, tracker)
    return None
