"""What --iteration means to each command: one step, a job for each of several, or their average."""

import dataclasses
from typing import NamedTuple

from reshard.errors import InputError
from reshard.options import values
from reshard.options.steps import LATEST, LastSteps, StepRange
from reshard.options.table import OptionTable
from reshard.sources.locations import Location
from reshard.sources.open import SourceSpec
from reshard.sources.steps import chosen_steps, latest_step

Wanted = int | list[int] | str | StepRange | LastSteps | None


class _SavedStep(NamedTuple):
    location: Location
    step: int | None


def at_steps(command: str, source: SourceSpec, table: OptionTable) -> tuple[SourceSpec, Wanted]:
    """The source at its step, and that step. Where each of several is a job, it has none, and they are returned."""
    wanted = table.iteration
    is_average = command == "average" or bool(source.others)
    is_one = isinstance(wanted, int | None) or wanted == LATEST
    if not is_one and not is_average:
        if command not in ("convert", "plan"):
            raise InputError(
                f"Only convert and plan take several iterations, or average for their mean. Give one, or {LATEST}."
            )
        if isinstance(wanted, StepRange | LastSteps):
            wanted = chosen_steps(source, wanted)
        return dataclasses.replace(source, weights=values.shares(table.weights, 1)), wanted

    saves = []
    for location in (source.location, *source.others):
        run = source.other(location, source.options_for(location))
        saves += [_SavedStep(location, step) for step in _steps_of(run, wanted)]
    if is_average and len(saves) < 2:
        raise InputError(
            "An average needs two sources or more, and then the target. For the steps of one run, give several as "
            "--iteration, as in last:3."
        )
    first, *others = saves
    source = dataclasses.replace(
        source,
        reading=dataclasses.replace(source.reading, iteration=first.step),
        others=tuple(save.location for save in others),
        other_steps=tuple(save.step for save in others),
        weights=values.shares(table.weights, len(saves)),
    )
    return source, first.step


def _steps_of(run: SourceSpec, wanted: Wanted) -> list[int] | list[int | None]:
    """The steps that one source gives to a single job."""
    if isinstance(wanted, list):
        return wanted
    if isinstance(wanted, int | None):
        return [wanted]
    if wanted == LATEST:
        return [latest_step(run)]
    steps = chosen_steps(run, StepRange(0) if isinstance(wanted, str) else wanted)
    if isinstance(wanted, LastSteps) and len(steps) < wanted.number:
        raise InputError(
            f"{run.store.url} has {len(steps)} finished steps, too few for the mean of its last {wanted.number}. "
            "Ask for fewer."
        )
    return steps
