"""The rest of a run: the files of a step that are neither weights nor optimizer state, and when each stays valid."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.side_files import Carried, SmallFile
from reshard.checkpoint.target import WriteOptions
from reshard.errors import InputError, StorageError

# Files by their paths from the folder of weights. One that lies beside that folder starts with "../".
StepFiles = Mapping[str, Carried]


class RunMove(NamedTuple):
    """A conversion that keeps the optimizer's state."""

    source: Checkpoint
    to: str  # the target's format
    writing: WriteOptions
    same_trainer: bool  # whether the trainer that saved the source is the one to load the target
    layout_change: str  # how the target's ranks differ from the source's, as a sentence. Empty if they do not


class KeptFiles(NamedTuple):
    """What a target gets for some of a step's files."""

    files: Mapping[str, SmallFile] = {}  # by their paths from the target's folder of weights
    warnings: Sequence[str] = ()
    left: str = ""  # the rule by which they all stay behind, where nothing is lost by that


def converted(move: RunMove, files: StepFiles) -> KeptFiles:
    """For files that the reader reads and the writer makes afresh, or that hold nothing of the run."""
    return KeptFiles()


def at_any_layout(move: RunMove, files: StepFiles) -> KeptFiles:
    """For files that the same trainer reads whatever its ranks are."""
    if not move.same_trainer:
        raise InputError("Another trainer will load the target.")
    return KeptFiles(files)


def at_same_layout(move: RunMove, files: StepFiles) -> KeptFiles:
    """For files that belong to a rank."""
    kept = at_any_layout(move, files)
    if move.layout_change:
        raise InputError(move.layout_change)
    return kept


def in_a_copy(move: RunMove, files: StepFiles) -> KeptFiles:
    """For files that may depend on anything, the model included."""
    kept = at_same_layout(move, files)
    if move.source.edits:
        raise InputError("The model is edited.")
    return kept


class RunFile(NamedTuple):
    """One kind of file that a trainer saves with a step."""

    pattern: str  # of its whole path from the folder of weights
    # It is given all that match, and raises an InputError with the cause alone if the target cannot have them.
    carry: Callable[[RunMove, StepFiles], KeptFiles]
    what: str = ""  # a noun for messages, unless `carry` never raises
    gap: gap_names.Name = gap_names.RUN_FILES


def _changed_layout(source: Checkpoint, writing: WriteOptions) -> str:
    if source.layout is None:
        return "The layout may change."
    if source.layout != writing.layout:
        return f"The layout changes from {source.layout} to {writing.layout}."
    return ""


class RestOfRun(NamedTuple):
    """What a format knows of the files that its trainers save with a step."""

    rows: Sequence[RunFile] = ()  # the first that matches a file decides
    beside: Callable[[Checkpoint], StepFiles] = lambda source: {}  # the step's files outside the folder of weights
    layout_change: Callable[[Checkpoint, WriteOptions], str] = _changed_layout  # asked only for the same trainer
    also_in: Collection[str] = ()  # the further formats that the same trainer loads


def files_above(source: Checkpoint, levels: int = 1) -> dict[str, Carried]:
    """The files of the step's folder, which is this far above the folder of weights, apart from those in the latter."""
    store = source.store
    own = "/".join(store.url.split("/")[-levels:]) + "/"
    for _ in range(levels):
        store = store.child("..")
    listed = {}
    with contextlib.suppress(StorageError):  # the user's keys may open the folder of weights alone
        listed = store.files()
    up = "../" * levels
    return {up + path: Carried(store, path, info) for path, info in listed.items() if not path.startswith(own)}
