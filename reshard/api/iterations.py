"""One job for several iterations of a run."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from reshard import gap_names, gaps
from reshard.api.options import Options
from reshard.api.results import Iterations, Result
from reshard.checkpoint.record import accepted_before
from reshard.errors import InputError, ReshardError, UnfinishedError, some
from reshard.formats.megatron.trackers import non_persistent_save
from reshard.options import values
from reshard.progress import Progress
from reshard.sources.locations import Location
from reshard.sources.open import SourceSpec
from reshard.sources.runs import OneStep, TrainingRun
from reshard.storage import Reader, check_location

MARK = "{iteration}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StepSource(SourceSpec):
    """One iteration of a run that has been listed already."""

    run: TrainingRun

    @functools.cached_property
    def store(self) -> Reader:
        step = self.reading.iteration
        if step in self.run.folders:
            return OneStep(self.run, step)
        return self.run.store


def numbered(location: Location, iteration: int | None) -> Location:
    """The path with the iteration's number in the place of MARK."""
    check_location(os.fspath(location))  # before any message repeats it
    if MARK in os.fspath(location) and iteration is None:
        raise InputError(f"{os.fspath(location)} has {MARK} in it. Give --iteration: a number, several, or all.")
    return os.fspath(location).replace(MARK, str(iteration))


def each_iteration(asked: Options, job: Callable[[Options], Result], *paths: Location | None) -> Iterations:
    """Run the job for each iteration that is asked for. `paths` are where it writes.

    A failure stops no other iteration. The worst is raised at the end, with the whole result.
    """
    started = time.monotonic()
    for path in paths:
        if path is not None and MARK not in os.fspath(path):
            check_location(os.fspath(path))
            raise InputError(f"Each iteration needs a place of its own. Put {MARK} in {os.fspath(path)}.")
    run = TrainingRun(asked.source.store)
    run.require_steps()
    numbers = asked.iteration if isinstance(asked.iteration, list) else run.steps
    rows = []
    errors: dict[int, ReshardError] = {}
    for number in numbers:
        row, error = _try_iteration(asked, run, number, job)
        rows.append(row | {"ok": error is None})
        if error:
            errors[number] = error
        remark = row.get("error") or row.get("reason", "")
        Progress(asked.progress).record(f"Iteration {number}: {row['status']}. {remark}")
    warnings = list(dict.fromkeys(_from_all(rows, "warnings")))
    if asked.iteration == values.ALL:
        warnings += _non_persistent_warnings(run)
    result = Iterations(not errors, run.store.url, rows, round(time.monotonic() - started, 3), warnings)
    if errors:
        raise _worst(errors, result)
    _require_applicable(asked.request.accept, run, result)
    return result


def _try_iteration(
    asked: Options, run: TrainingRun, number: int, job: Callable[[Options], Result]
) -> tuple[dict[str, Any], ReshardError | None]:
    """One iteration's row of the result, and its failure. One that is still being saved is skipped."""
    row: dict[str, Any] = {"iteration": number, "status": "skipped", "exit_status": 0}
    try:
        if asked.iteration == values.ALL and run.is_past_tracker(number):
            raise UnfinishedError(f"The run's tracker names {run.tracked}.")
        row |= job(_at_step(asked, run, number)).to_dict()
    except ReshardError as error:
        if isinstance(error, UnfinishedError) and run.may_be_unfinished(number):
            return row | {"reason": f"It is still being saved. {error}"}, None
        if error.result:
            row |= error.result.to_dict()
        return row | {"status": "failed", "exit_status": error.exit_status, "error": str(error)}, error
    was_there = row.get("resumed_bytes") and not row["write_bytes"]
    row["status"] = "unchanged" if was_there else "done"
    return row, None


def _from_all(rows: list[dict[str, Any]], key: str) -> Iterator[Any]:
    """The items that the iterations list under this key."""
    for row in rows:
        yield from row.get(key, ())


def _at_step(asked: Options, run: TrainingRun, number: int) -> Options:
    fields = {field.name: getattr(asked.source, field.name) for field in dataclasses.fields(SourceSpec)}
    fields["reading"] = dataclasses.replace(asked.source.reading, iteration=number)
    return dataclasses.replace(asked, source=_StepSource(**fields, run=run), iteration=number, one_of_several=True)


def _non_persistent_warnings(run: TrainingRun) -> list[str]:
    folder = non_persistent_save(run.store, run.steps[-1] + 1)
    if folder is None:
        return []
    return [f"{run.store.name(folder)} is newer than all of the run's iterations. To convert it too, give that folder."]


def _worst(errors: Mapping[int, ReshardError], result: Iterations) -> ReshardError:
    number = max(errors, key=lambda number: errors[number].exit_status)
    worst = errors[number]
    failed = f"{len(errors)} of {len(result.iterations)} iterations failed: {some(map(str, errors), 20)}"
    worst.args = (f"{failed}. In {number}: {worst}",)
    worst.result = result
    return worst


def _require_applicable(accepted: Collection[str], run: TrainingRun, result: Iterations) -> None:
    """Refuse an --accept that no iteration has needed. One that is still being saved may yet need it."""
    if not accepted or any(row["status"] == "skipped" for row in result.iterations):
        return
    differences = gaps.of_rows(_from_all(result.iterations, "differences"))
    try:
        gaps.require_applicable(differences, accepted, [*gap_names.FOUND_LATE, *accepted_before(run.store)])
    except InputError as error:
        error.result = result
        raise
