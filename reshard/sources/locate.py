"""The way down from the folder that the user gave to the weights: by the trackers, and wherever there is no choice."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from reshard.checkpoint.checkpoint import ADAPTER
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.containers.tracker import MAX_TRACKER_BYTES, RELEASE, TRACKER
from reshard.errors import InputError, StorageError, UnfinishedError, some
from reshard.formats.format import Files
from reshard.formats.hf import files as hf_files
from reshard.formats.megatron.trackers import refuse_non_persistent
from reshard.formats.trainers.folder import COMPANIONS, side_files_in, step_number
from reshard.sources.trackers import (
    ITERATION_FLAG,
    LINK,
    STEP_FOLDERS,
    NamedStep,
    StepFolders,
    parse_step,
    read_step,
    tracked_step,
)
from reshard.sources.unpublished import has_journal, refuse_unpublished
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each

HoldsWeights = Callable[[Files], bool]
_MAX_DEPTH = 5
_LISTED = 8  # folders in a message
_NO_WEIGHTS = re.compile(r"\..*|(optim(izer)?s?|extra|rng|dataloader|(lr_)?scheduler)([_-].*)?")
_NAMED_BY_A_TRAINER = re.compile(r"global_step[0-9]+|pytorch_model_fsdp_[0-9]+|dist_ckpt|model|weights")


class ListedFolder(NamedTuple):
    store: Reader
    files: Files
    entered: bool = False  # the walk came to it from the folder above, which may hold its config


def locate(store: Reader, iteration: int | None, holds_weights: HoldsWeights) -> ListedFolder | None:
    """A source's folder of weights, or else the one that should have held them. None if it has no such iteration."""
    start = _unlisted_step(store, iteration)
    if start is None:
        start = ListedFolder(store, store.files())
        refuse_unpublished(start.store, start.files)
        if iteration is None and TRACKER in start.files:
            return _in_place_of_an_iteration(start, holds_weights)
    else:
        iteration = None  # this is its folder
    if iteration is None and holds_weights(start.files):
        return start
    weights = _source_below(start, iteration, holds_weights)
    if weights is None and iteration is None:
        return start
    return weights


def _unlisted_step(run: Reader, iteration: int | None) -> ListedFolder | None:
    """Go straight to the step where its folder's name is known. A run can have a million files."""
    trackers = [folders.tracker for folders in STEP_FOLDERS if iteration is None]
    contents = for_each(run, lambda tracker: run.first_bytes(tracker, MAX_TRACKER_BYTES), trackers)
    stored = dict(zip(trackers, contents, strict=True))
    for folders in STEP_FOLDERS:
        name = _tracked_name(run, folders, stored[folders.tracker]) if iteration is None else folders.name_of(iteration)
        if name is None:
            continue
        step = ListedFolder(run.child(name), run.child(name).files())
        if not folders.holds_a_save(step.files):
            continue
        if iteration is not None:
            refuse_unpublished(step.store, step.files)
        return step
    return None


def _tracked_name(run: Reader, folders: StepFolders, data: bytes | None) -> str | None:
    if data is None:
        return None
    step = parse_step(run, folders.tracker, data)
    _refuse_a_second_latest(run, step)
    if step.number is not None:
        return folders.name_of(step.number)
    return RELEASE if step.folder == RELEASE else None


def _in_place_of_an_iteration(run: ListedFolder, holds_weights: HoldsWeights) -> ListedFolder:
    """The weights of a run that has Megatron's tracker, and no save in the iteration's folder that this names."""
    if hf_files.holds_weights(run.files):  # ms-swift can save this way
        return run
    if not holds_weights(run.files):
        weights = _source_below(run, None, holds_weights)  # verl has this tracker too, and folders of its own
        if weights is not None:
            return weights
        if CONFIG not in run.files:
            return run
    # Nothing shows that the weights or the config beside the tracker are of that step.
    raise UnfinishedError(
        f"{TRACKER} names {read_step(run.store, run.files, TRACKER)}, but {run.store.url} has no weights of that "
        "step. Copy the whole run, or remove that file if it is left from another save."
    )


def _source_below(start: ListedFolder, iteration: int | None, holds_weights: HoldsWeights) -> ListedFolder | None:
    if has_journal(start.files):  # what lies below a conversion's target is its work in progress
        return None
    # A Hugging Face model below a config is another model, or another copy: the folder's own weights are missing.
    passes_over_hf = CONFIG in start.files and iteration is None

    def is_the_source(files: Files) -> bool:
        return holds_weights(files) and not (passes_over_hf and hf_files.holds_weights(files))

    weights = enter(start.store, start.files, iteration, is_the_source)
    if weights is not None:
        refuse_unpublished(weights.store, weights.files)
    return weights


def enter(store: Reader, files: Files, iteration: int | None, holds_weights: HoldsWeights) -> ListedFolder | None:
    """Walk down to the weights, through the folder of `iteration` if one is given. None if there are none."""
    folder = ListedFolder(store, files)
    while iteration is not None or not holds_weights(folder.files):
        candidates = _candidates(folder.files, holds_weights, _MAX_DEPTH)
        if not candidates:
            return None
        step: NamedStep | None
        if iteration is not None and _has_steps(candidates):
            step = NamedStep(ITERATION_FLAG, iteration)
            iteration = None
        else:
            step = tracked_step(folder.store, folder.files)
        name = _choose(folder.store, candidates, step)
        folder = ListedFolder(folder.store.child(name), candidates[name], entered=True)
    return folder


def _candidates(files: Files, holds_weights: HoldsWeights, depth: int) -> dict[str, Files]:
    """The subfolders that hold weights, themselves or further down."""
    candidates = {}
    for name, inside in sorted(subfolders(files).items()):
        if _NO_WEIGHTS.fullmatch(name):
            continue
        if holds_weights(inside) or (depth > 0 and _candidates(inside, holds_weights, depth - 1)):
            candidates[name] = inside
    # The weights beside a trainer's config are a copy of the others.
    originals = {name: inside for name, inside in candidates.items() if name not in COMPANIONS}
    return originals or candidates


def _choose(store: Reader, candidates: Mapping[str, Files], step: NamedStep | None) -> str:
    """The one subfolder to enter. A choice is listed, and never made."""
    names = list(candidates)
    if step is not None:
        names = [name for name in names if step.is_in(name)]
        if not names:
            raise no_such_step(store, step, candidates)
        _refuse_a_second_latest(store, step)
    if len(names) == 1:
        return names[0]
    remedy = "Give one of those folders."
    if _has_steps(candidates):
        if store.side != ADAPTER:  # the flag chooses a step of the base
            remedy = "Give one of those folders, or --iteration."
        linked = store.child(LINK).files()
        for name in names:
            if candidates[name] == linked:
                return name
    raise InputError(f"{store.url} holds several checkpoints: {some(_newest_first(names), _LISTED)}. {remedy}")


def _refuse_a_second_latest(run: Reader, step: NamedStep) -> None:
    if step.by == TRACKER:
        refuse_non_persistent(run, step.folder)


def no_such_step(run: Reader, step: NamedStep, others: Collection[str]) -> UnfinishedError:
    """The refusal of a step that a run lacks. `others` are the folders that it has."""
    if others:
        remedy = f"It has {some(_newest_first(others), _LISTED)}: give one of those folders."
    else:
        remedy = "It has no other steps, so leave --iteration out, or give the run's folder."
    return UnfinishedError(f"{step.by} names {step}, but {run.url} has no weights of that step. {remedy}")


def _has_steps(names: Iterable[str]) -> bool:
    return any(step_number(name) is not None for name in names)


def _newest_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: -(step_number(name) or 0))


def subfolders(files: Mapping[str, FileInfo]) -> dict[str, Files]:
    """The listing of each subfolder, from that of the folder."""
    folders: dict[str, Files] = {}
    for path, info in files.items():
        folder, slash, rest = path.partition("/")
        if slash:
            folders.setdefault(folder, {})[rest] = info
    return folders


def beside(weights: ListedFolder) -> SideFiles:
    """The side files in the folder above, if that is known to belong to these weights."""
    name = weights.store.url.rpartition("/")[2]
    if not weights.entered and not _NAMED_BY_A_TRAINER.fullmatch(name):
        return SideFiles()
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        above = weights.store.child("..")
        if any(above.get(path) is not None for path in (f"{COMPANIONS[0]}/{CONFIG}", CONFIG)):
            return side_files_in(above, above.files())
    return SideFiles()
