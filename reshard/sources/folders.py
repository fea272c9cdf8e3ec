"""The folders around a trainer's weights: its steps, its trackers, and the config and tokenizer that lie beside."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.containers.tracker import TRACKER
from reshard.errors import InputError, StorageError, UnfinishedError, some
from reshard.formats.megatron.trackers import refuse_non_persistent
from reshard.formats.trainers.folder import COMPANIONS, side_files_in, step_number
from reshard.storage import FileInfo, Reader
from reshard.text import decoded

Files = dict[str, FileInfo]
# Each holds a step's number or its folder's name: Megatron's and verl's, DeepSpeed's, SkyRL's and Automodel's.
TRACKERS = (TRACKER, "latest", "latest_ckpt_global_step.txt", "LATEST.txt")
LINK = "LATEST"  # Automodel's tracker, where the disk has links
MAX_DEPTH = 5
_NO_WEIGHTS = re.compile(r"\..*|(optim(izer)?s?|extra|rng|dataloader|(lr_)?scheduler)([_-].*)?")
_NAMED_BY_A_TRAINER = re.compile(r"global_step[0-9]+|pytorch_model_fsdp_[0-9]+|dist_ckpt|model|weights")


class Found(NamedTuple):
    store: Reader
    files: Files
    entered: bool = False  # it lies below the folder that the user gave


def subfolders(files: Mapping[str, FileInfo]) -> dict[str, Files]:
    folders: dict[str, Files] = {}
    for path, info in files.items():
        folder, slash, rest = path.partition("/")
        if slash:
            folders.setdefault(folder, {})[rest] = info
    return folders


def tracked(store: Reader, files: Mapping[str, FileInfo], names: Sequence[str] = TRACKERS) -> tuple[str, str] | None:
    """The folder's tracker, and what that says."""
    name = next((name for name in names if name in files), None)
    return (name, decoded(bytes(store.read(name, 0, min(files[name].size, 4096)))).strip()) if name else None


def candidates(files: Files, detect: Callable[[Files], bool], depth: int = MAX_DEPTH) -> dict[str, Files]:
    """The subfolders that hold weights, at any depth."""
    below = {name: held for name, held in sorted(subfolders(files).items()) if not _NO_WEIGHTS.fullmatch(name)}
    found = {
        name: held for name, held in below.items() if detect(held) or (depth and candidates(held, detect, depth - 1))
    }
    return {name: held for name, held in found.items() if name not in COMPANIONS} or found  # a copy of the others


def enter(store: Reader, files: Files, iteration: int | None, detect: Callable[[Files], bool]) -> Found | None:
    """Go down to the weights, by the trackers and wherever there is no choice. None if there are none."""
    found = Found(store, files)
    while iteration is not None or not detect(found.files):
        store, files, _ = found
        if not (folders := candidates(files, detect)):
            return None
        steps = {name: number for name in folders if (number := step_number(name)) is not None}
        if iteration is not None and steps:
            asker = "--iteration"
            wanted = str(iteration)
            iteration = None
        else:
            asker, wanted = tracked(store, files) or ("", "")
        named = [
            name for name in folders if name == wanted or (wanted.isdecimal() and steps.get(name) == int(wanted[:19]))
        ]
        if asker and not named:
            raise UnfinishedError(
                f"{asker} names {wanted[:80]!r}, but {store.url} has no weights of that step. "
                f"It has {some(folders, 8)}: give one of those folders."
            )
        if len(named := named or [*folders]) > 1:
            latest = store.child(LINK).files() if steps else None
            named = [name for name in named if folders[name] == latest][:1] or named
        if len(named) > 1:
            raise InputError(
                f"{store.url} holds several checkpoints: {some(sorted(named, key=lambda n: -steps.get(n, 0)), 8)}. "
                f"Give one of those folders{', or --iteration' if steps else ''}."
            )
        if asker == TRACKER:
            refuse_non_persistent(store, named[0])
        found = Found(store.child(named[0]), folders[named[0]], True)
    return found


def beside(weights: Found) -> SideFiles:
    """Those in the folder above, if that is known to belong to these weights."""
    if weights.entered or _NAMED_BY_A_TRAINER.fullmatch(weights.store.url.rpartition("/")[2]):
        with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
            above = weights.store.child("..")
            if any(above.get(path) is not None for path in (f"{COMPANIONS[0]}/{CONFIG}", CONFIG)):
                return side_files_in(above, above.files())
    return SideFiles()
