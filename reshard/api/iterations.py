"""One job for several iterations of a run."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from reshard.api import values
from reshard.api.options import ConvertOptions, Options, parse
from reshard.api.results import Iterations, Result
from reshard.errors import InputError, ReshardError, UnfinishedError, some
from reshard.formats.folders import run_steps
from reshard.formats.open import Location
from reshard.progress import Progress

MARK = "{iteration}"


def are_several(options: Mapping[str, Any]) -> bool:
    return not isinstance(values.iterations(options.get("iteration")), int | None)


def numbered(location: Location, iteration: int | None) -> Location:
    if MARK in os.fspath(location) and iteration is None:
        raise InputError(f"{os.fspath(location)} has {MARK} in it. Give --iteration: a number, several, or all.")
    return os.fspath(location).replace(MARK, str(iteration))


def each_iteration(
    src: Location, options: Mapping[str, Any], job: Callable[[Options], Result], *paths: Location | None
) -> Iterations:
    """A failure stops no other iteration. The worst is raised at the end, with the whole result."""
    started, asked = time.monotonic(), parse(src, {**options, "iteration": None}, ConvertOptions)
    if unmarked := [os.fspath(path) for path in paths if path is not None and MARK not in os.fspath(path)]:
        raise InputError(f"Each iteration needs a place of its own. Put {MARK} in {unmarked[0]}.")
    wanted, (steps, tracked) = values.iterations(options["iteration"]), run_steps(asked.source.store)
    if not steps:
        raise InputError(f"{asked.source.store.url} has no folders of iterations. Give the folder of the whole run.")
    rows, errors = list[dict[str, Any]](), dict[int, ReshardError]()
    for number in wanted if isinstance(wanted, list) else steps:
        row: dict[str, Any] = {"iteration": number, "status": "skipped", "exit_status": 0}
        later = tracked is not None and number > tracked and number in steps
        reading = asked.source.reading._replace(iteration=number)
        try:
            if later and wanted == values.ALL:
                raise UnfinishedError(f"The run's tracker names {tracked}.")
            row |= job(dataclasses.replace(asked, source=dataclasses.replace(asked.source, reading=reading))).to_dict()
            row["status"] = "unchanged" if row.get("resumed_bytes") and not row["write_bytes"] else "done"
        except ReshardError as error:
            if isinstance(error, UnfinishedError) and (later or number == steps[-1]):
                row["reason"] = f"It is still being saved. {error}"
            else:
                errors[number] = error
                row |= error.result.to_dict() if error.result else {}
                row |= {"status": "failed", "exit_status": error.exit_status, "error": str(error)}
        rows.append(row | {"ok": number not in errors})
        Progress(asked.progress).record(
            f"Iteration {number}: {row['status']}. {row.get('error') or row.get('reason', '')}"
        )
    warnings = list(dict.fromkeys(warning for row in rows for warning in row.get("warnings", ())))
    result = Iterations(not errors, asked.source.store.url, rows, round(time.monotonic() - started, 3), warnings)
    if errors:
        number = max(errors, key=lambda number: errors[number].exit_status)
        worst = errors[number]
        worst.args = (
            f"{len(errors)} of {len(rows)} iterations failed: {some(map(str, errors), 20)}. In {number}: {worst}",
        )
        worst.result = result
        raise worst
    return result
