"""Trace the damage in a conversion's output to its sources, and find the zeros that its arithmetic would hide."""

from collections.abc import Mapping, Set

from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.digest import Tally
from reshard.gaps import Gap
from reshard.model import matrix
from reshard.ops.base import Copy
from reshard.pieces import Box
from reshard.planner import reads
from reshard.planner.plan import Plan
from reshard.run.checks import damage
from reshard.run.checks.damage import Damage
from reshard.run.checks.scan import Scanner

SAMPLE = 256  # elements of a matrix. Only if they are all zero is the rest read


def damage_gaps(plan: Plan, written: Checkpoint, tallies: Mapping[str, Tally], scanner: Scanner) -> list[Gap]:
    """A gap for each kind of damage, given the tallies of the read-back."""
    scanner = scanner.fresh()
    in_output = damage.find(written, tallies)
    known = {(one.kind, one.tensor) for one in in_output}
    hidden = [one for one in _hidden_damage(plan, scanner) if (one.kind, one.tensor) not in known]
    return traced(plan, in_output, hidden, scanner)


def traced(plan: Plan, in_output: list[Damage], hidden: list[Damage], scanner: Scanner) -> list[Gap]:
    """The gaps for damage in the output, and for that which only the source shows, with where each lies."""
    gaps = []
    for kind, tensors in damage.by_kind(in_output + hidden).items():
        places = {}
        for one in tensors[: damage.NAMED]:
            places[one] = damage.place(plan.source, one.stored) if one in hidden else _origin(plan, one, scanner)
        gaps.append(damage.gap(kind, tensors, places))
    return gaps


def _origin(plan: Plan, in_output: Damage, scanner: Scanner) -> str:
    """The place of the input that has the same damage."""
    inputs = [tensor for _, tensor in plan.recipes.inputs(in_output.stored)]
    for one in _scan_whole(plan.source, inputs, scanner):
        if one.kind == in_output.kind:
            return damage.place(plan.source, one.stored)
    return "as this conversion makes it"


def _hidden_damage(plan: Plan, scanner: Scanner) -> list[Damage]:
    """A wiped matrix leaves no zeros once others are added to it, or where a zero byte stands for another value."""
    source = plan.source
    patterns = sound.patterns(source)
    watched = _at_risk(plan, sound.with_offset(source, patterns))
    if not watched:
        return []
    wants = [_sample(source, name) for name in watched if not sound.may_be_zero(source, name)]
    batches = list(reads.schedule(wants, source.sources(), scanner.budget.reads))
    samples = scanner.tallies(batches, patterns, "Sampling the source")
    suspects = [name for name in watched if name in samples and damage.is_wiped(source, name, samples[name])]
    return _scan_whole(source, suspects, scanner)


def _at_risk(plan: Plan, disguised: Set[str]) -> list[str]:
    """The stored tensors that an update adds to others, or that are decoded and have a `disguised` zero."""
    source = plan.source
    updated = {name for name, tensor in source.tensors.items() if tensor.updates}
    if not updated and not disguised:
        return []
    names = []
    for name, shared in plan.recipes.shared.items():
        if isinstance(shared.recipe.op, Copy):
            continue
        inputs = [tensor for _, tensor in plan.recipes.inputs(name)]
        mixed = len(inputs) > 1 and source.owner(inputs[0]).root in updated
        names += [tensor for tensor in inputs if mixed or tensor in disguised]
    return list(dict.fromkeys(names))


def _sample(source: Checkpoint, name: str) -> reads.Want:
    rows, columns = matrix(source.stored[name].shape)
    middle = rows // 2  # an embedding's first and last rows are often padding
    return reads.Want(source.copy(name), Box(middle, middle + 1, 0, min(columns, SAMPLE)), name)


def _scan_whole(source: Checkpoint, names: list[str], scanner: Scanner) -> list[Damage]:
    if not names:
        return []
    return damage.find(source, scanner.examine(source, names, [], "Tracing damage").tallies)
