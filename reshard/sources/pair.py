"""Open two checkpoints of one model, to compare them."""

import dataclasses

from reshard.checkpoint.checkpoint import TARGET, Checkpoint
from reshard.checkpoint.describe import describe
from reshard.checkpoint.guess import GUESS
from reshard.checkpoint.outline import NoArchitectureError
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.errors import InputError
from reshard.sources.open import SourceSpec, require_applicable
from reshard.sources.runs import TrainingRun


def open_pair(a: SourceSpec, b: SourceSpec) -> tuple[Checkpoint, Checkpoint]:
    """One that does not record its architecture takes --like's, or the other's."""
    if a.reading.iteration is not None and not TrainingRun(a.store).steps and TrainingRun(b.store).steps:
        b = dataclasses.replace(b, reading=a.reading)  # --iteration can only be meant for B
        a = dataclasses.replace(a, reading=dataclasses.replace(a.reading, iteration=None))
    first = _open_by_itself(a, may_borrow=True)
    second = _open_by_itself(b, may_borrow=b.like is not None or first is not None)
    if first and second:
        first = _following_a_guess(a, first, second)
        second = _following_a_guess(b, second, first)
    if a.release and first and second:
        _require_like_either(a.release.side_files, first, second)
    if first is None:
        first = a.edited(second.model.side_files if second else None)
    if second is None:
        second = b.edited(first.model.side_files)
    require_applicable(a.reading, [first, second])
    _require_common_names(first, second)
    return first, dataclasses.replace(second, name=TARGET)


def _open_by_itself(spec: SourceSpec, may_borrow: bool) -> Checkpoint | None:
    """None if it needs another's config, and there may be one."""
    try:
        return dataclasses.replace(spec, like=None).edited()
    except NoArchitectureError:
        if not may_borrow:
            raise
        return None


def _following_a_guess(spec: SourceSpec, opened: Checkpoint, other: Checkpoint) -> Checkpoint:
    """A checkpoint with no family takes the one that was guessed for the other, if that is of its model_type."""
    guess = other.model.family.guess
    if guess is None or opened.model.family_name or opened.model.config.get("model_type") != guess.model_type:
        return opened
    return dataclasses.replace(spec, like=None, guess=guess).edited()


def _require_like_either(like: SideFiles, first: Checkpoint, second: Checkpoint) -> None:
    """Neither needs --like, as when it is left from the command that converted them. It must still be their model."""
    if not (first.model.family_name and second.model.family_name):
        return
    try:
        describe(second.model.side_files.only([CONFIG, GUESS]), like.only([CONFIG]))
    except InputError:
        describe(first.model.side_files.only([CONFIG, GUESS]), like.only([CONFIG]))


def _require_common_names(first: Checkpoint, second: Checkpoint) -> None:
    """A model that goes by its keys has no tensor's name in common with a family's."""
    by_key = [one.model for one in (first, second) if one.model.arch.keyed and not one.model.arch.layers]
    if len(by_key) == 1 and by_key[0].formats:
        raise InputError(by_key[0].formats.reason)
