"""Find the steps of a run that --iteration names by their place: the latest, a range, or the last few."""

import contextlib
import dataclasses

from reshard.errors import InputError, UnfinishedError, some
from reshard.formats.megatron.trackers import non_persistent_save
from reshard.options.steps import LastSteps, StepRange
from reshard.sources.detect import open_checkpoint
from reshard.sources.locations import names_a_config
from reshard.sources.open import SourceSpec
from reshard.sources.runs import TrainingRun


def latest_step(source: SourceSpec) -> int | None:
    """The run's newest finished step. None leaves the choice to the folder, as when it is a single save."""
    if names_a_config(source.location):
        return None
    run = TrainingRun(source.store)
    steps = _finished_steps(source, run)
    if not steps or non_persistent_save(run.store, steps[-1]):
        return None
    return steps[-1]


def chosen_steps(source: SourceSpec, wanted: StepRange | LastSteps) -> list[int]:
    """The run's finished steps that are wanted, oldest first."""
    run = TrainingRun(source.store)
    run.require_steps()
    finished = _finished_steps(source, run)
    chosen = wanted.among(finished)
    if not chosen:
        has = some(map(str, finished), 20) or "none yet"
        raise InputError(f"--iteration names no finished step of {run.store.url}. It has {has}.")
    return chosen


def _finished_steps(source: SourceSpec, run: TrainingRun) -> list[int]:
    steps = [step for step in run.steps if not run.is_past_tracker(step)]
    if steps and run.may_be_unfinished(steps[-1]) and _is_unfinished(source, steps[-1]):
        return steps[:-1]
    return steps


def _is_unfinished(source: SourceSpec, step: int) -> bool:
    """With no tracker, only a step's own files show it."""
    with contextlib.suppress(InputError):  # any other fault is reported when the job opens the step
        try:
            open_checkpoint(source.store, dataclasses.replace(source.reading, iteration=step))
        except UnfinishedError:
            return True
    return False
