"""Experts that are equal to one another, from their digests. Upcycling makes them, and so does a bad export."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import is_state
from reshard.digest import Tally
from reshard.run.checks.damage import is_wiped

# An expert's number follows "experts", or in a stack of matrices that goes by its key, ends the name.
_NUMBERED = re.compile(r"(?P<module>.*experts)\.(?P<number>\d+)\.(?P<matrix>.+)")
_STACKED = re.compile(r"(?P<module>.*experts)\.(?P<matrix>.+)\[(?P<number>\d+)\]")


class _ExpertMatrix(NamedTuple):
    name: str
    digests: list[int]  # of its components


def equal_experts(checkpoint: Checkpoint, tallies: Mapping[str, Tally]) -> list[list[str]]:
    """Groups of whole experts that are equal, and then of equal matrices in experts that differ otherwise."""
    experts = _experts(checkpoint, tallies)
    whole: defaultdict[object, list[str]] = defaultdict(list)
    for expert, matrices in experts.items():
        whole[frozenset((kind, *matrix.digests) for kind, matrix in matrices.items())].append(expert)
    single: defaultdict[object, list[str]] = defaultdict(list)
    for first_of_equals, *_ in whole.values():
        for kind, matrix in experts[first_of_equals].items():
            single[kind, *matrix.digests].append(matrix.name)
    return [group for group in (*whole.values(), *single.values()) if len(group) > 1]


def _experts(checkpoint: Checkpoint, tallies: Mapping[str, Tally]) -> dict[str, dict[str, _ExpertMatrix]]:
    """Each expert's matrices by their kinds, such as gate. Those that are zero, or may be, say nothing."""
    experts: defaultdict[str, dict[str, _ExpertMatrix]] = defaultdict(dict)
    for stored, tally in tallies.items():
        name = checkpoint.owner(stored).name
        match = _NUMBERED.fullmatch(name) or _STACKED.fullmatch(name)
        if not match or is_state(name) or is_wiped(checkpoint, stored, tally) or sound.may_be_zero(checkpoint, stored):
            continue
        matrices = experts[f"{match['module']}.{match['number']}"]
        matrices.setdefault(match["matrix"], _ExpertMatrix(name, [])).digests.append(tally.digest)
    return experts
