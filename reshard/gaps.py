"""A difference between the source's model and what a loader will compute, and the one way to go on with it.

Whatever finds a difference carries it, folds it into the weights, or returns a Gap. A job with a gap is refused unless
the user has accepted that gap by its name.
"""

import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from reshard import gap_names
from reshard.errors import InputError


class Gap(NamedTuple):
    name: gap_names.Name  # what --accept takes: a row of gap_names.py, or an unknown setting's own name
    sentence: str  # what would differ or be lost, and any way to avoid that


class GapError(InputError):
    """A refusal that --accept can lift."""


def names(gaps: Iterable[Gap]) -> list[str]:
    return sorted({gap.name for gap in gaps})


def is_accepted(name: str, accepted: Collection[str]) -> bool:
    """Whether the user has accepted a gap. Flags are often typed with hyphens, so those count as underscores."""
    return name.replace("-", "_") in [one.replace("-", "_") for one in accepted]


def require_accepted(gaps: Iterable[Gap], accepted: Collection[str]) -> None:
    """Refuse all the gaps that are not accepted at once, so that one more try is enough."""
    standing = [gap for gap in gaps if not is_accepted(gap.name, accepted)]
    if not standing:
        return
    sentences = " ".join(dict.fromkeys(gap.sentence for gap in standing))
    raise GapError(f"{sentences} Give {accept_flags(names(standing))} to go on all the same.")


def require_applicable(gaps: Iterable[Gap], accepted: Iterable[str], later: Collection[str] = ()) -> None:
    """Refuse a name that is none of this job's. `later` are those that its work may still find."""
    known = names(gaps)
    for name in accepted:
        if is_accepted(name, [*known, *later]):
            continue
        remedy = f"It has only these: {', '.join(known)}." if known else "It has none, so leave that out."
        raise InputError(f"This job has no difference named {name!r} to accept. {remedy}")


def accept_flags(to_accept: Iterable[str]) -> str:
    """The flags that accept these gaps. A name can come from a checkpoint, so it is quoted for a shell."""
    return " ".join(f"--accept {shlex.quote(name)}" for name in to_accept)


def rows(gaps: Iterable[Gap], accepted: Collection[str]) -> list[dict[str, Any]]:
    """The `differences` of a result."""
    return [
        {"name": gap.name, "message": gap.sentence, "accepted": is_accepted(gap.name, accepted)}
        for gap in dict.fromkeys(gaps)
    ]


def of_rows(differences: Iterable[Mapping[str, Any]]) -> list[Gap]:
    """The gaps that `rows` has listed."""
    return [Gap(row["name"], row["message"]) for row in differences]
