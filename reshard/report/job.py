"""What a page says of its job beside the verdicts: what was accepted, when it ran, and how to run it again."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from reshard import gap_names
from reshard.report.markup import Markup, tag
from reshard.storage.redaction import redact


class Job(NamedTuple):
    """What the page shows of a job, and its result does not hold."""

    words: Sequence[str]  # of its command line
    megatron_flags: str = ""  # what `reshard args` says of the checkpoint, if that is Megatron's
    headers_read: bool = True  # false for a plan from a config alone


def accepted_card(result: Mapping[str, Any], forward: Mapping[str, Any]) -> Markup | None:
    """Each accepted name, how much it matters, and what it stands for in this job. None if there is none."""
    items = []
    for name, message in dict.fromkeys(_accepted(result, forward)):
        meaning = gap_names.meaning(name)
        effect, _ = meaning.effect.value
        items.append(tag("li", tag("code", name), f" ({effect.lower()}): {message or f'{meaning.what_differs}.'}"))
    if not items:
        return None
    return tag("div", tag("h2", "Accepted"), tag("ul", *items), class_="card accepted", id="accepted")


def _accepted(result: Mapping[str, Any], forward: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each name and its message. Of one that a check has only left out, the result has no message."""
    described = [(one["name"], one["message"]) for one in result.get("differences", ()) if one["accepted"]]
    yield from described
    named = dict(described)
    for name in (*result.get("accepted", ()), *forward.get("left_out", ())):
        if name not in named:
            yield name, ""


def facts(job: Job) -> Markup:
    rows: dict[str, object] = {
        "Date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "Command": _unbroken(shlex.join(map(redact, job.words))),
    }
    if job.megatron_flags:
        rows["reshard args"] = _unbroken(job.megatron_flags)
    cells = [tag("tr", tag("th", label), tag("td", value)) for label, value in rows.items()]
    return tag("table", *cells, id="job")


def _unbroken(line: str) -> Markup:
    """A command whose lines end between its words. A browser would also break a flag at its hyphens."""
    return tag("code", *(tag("span", word) for word in re.split("(?<= )", line)))
