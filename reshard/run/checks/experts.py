"""Experts that are equal to one another, from their digests. Upcycling makes them, and so does a bad export."""

import re
from collections import defaultdict
from collections.abc import Mapping

from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import is_state
from reshard.digest import Tally
from reshard.run.checks.damage import is_wiped

# An expert's number follows "experts", or in a stack of matrices that goes by its key, ends the name.
_NUMBERED = re.compile(r"(?P<module>.*experts)\.(?P<number>\d+)\.(?P<matrix>.+)")
_STACKED = re.compile(r"(?P<module>.*experts)\.(?P<matrix>.+)\[(?P<number>\d+)\]")


def equal_experts(checkpoint: Checkpoint, tallies: Mapping[str, Tally]) -> list[list[str]]:
    """Groups of whole experts that are equal, and then of equal matrices in experts that differ otherwise."""
    experts: defaultdict[str, dict[str, list[int]]] = defaultdict(dict)  # the digests of each one's matrices
    names: dict[tuple[str, str], str] = {}
    for stored, tally in tallies.items():
        name = checkpoint.owner(stored).name
        found = _NUMBERED.fullmatch(name) or _STACKED.fullmatch(name)
        if not found or is_state(name) or is_wiped(checkpoint, stored, tally) or sound.may_be_zero(checkpoint, stored):
            continue
        expert = f"{found['module']}.{found['number']}"
        experts[expert].setdefault(found["matrix"], []).append(tally.digest)
        names[expert, found["matrix"]] = name

    whole: defaultdict[object, list[str]] = defaultdict(list)
    for expert, matrices in experts.items():
        whole[frozenset((matrix, *digests) for matrix, digests in matrices.items())].append(expert)
    single: defaultdict[object, list[str]] = defaultdict(list)
    for expert, *_ in whole.values():
        for matrix, digests in experts[expert].items():
            single[matrix, *digests].append(names[expert, matrix])
    return [group for group in (*whole.values(), *single.values()) if len(group) > 1]
