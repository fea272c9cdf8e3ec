"""The checks of a conversion, for tensors that are handed out one by one and never written."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from reshard import gap_names, gaps
from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensors import Part, Replica
from reshard.digest import Tally, tally
from reshard.dtypes import PATTERNS, Pattern
from reshard.ops.base import Fetch, Op
from reshard.pieces import Box
from reshard.planner import scans
from reshard.planner.plan import Plan
from reshard.planner.reads import Want
from reshard.run.checks import damage, inputs
from reshard.run.checks.replicas import check_replicas
from reshard.run.checks.scan import Scanner


class Vetting:
    """Refuses what converting would, as soon as the values that show it are read."""

    def __init__(self, plan: Plan, written: Checkpoint, thorough: bool) -> None:
        """`written` is the target as it would open. `thorough` also compares the copies that ranks have saved."""
        self._plan = plan
        self._written = written
        self._patterns = sound.patterns(written)
        self._replicas = defaultdict[str, list[Replica]](list)  # by the tensor whose reads compare them
        self._out_of_reach: list[Replica] = []  # padding, and the copies of weights whose masters are read instead
        replicas = plan.replicas(thorough)
        read = _tensors_read(plan) if replicas else set()
        for replica in replicas:
            tensor = replica.part.piece.tensor
            if tensor in read:
                self._replicas[tensor].append(replica)
            else:
                self._out_of_reach.append(replica)

    def check_source(self, scanner: Scanner) -> None:
        """Make the checks that no read of a tensor would."""
        plan = self._plan
        check_replicas(plan.source, self._out_of_reach, scanner)
        hidden_damage = inputs.damage_gaps(plan, self._written, {}, scanner)
        gaps.require_accepted(hidden_damage, plan.request.accept)

    def replicas_of(self, wants: Iterable[Want]) -> dict[Replica, Replica]:
        """The copies of just what these are made from, each with the replica that it is a part of."""
        if not self._replicas:
            return {}
        parts = {}
        for want in wants:
            for ref, needed in want.op.needs(want.box):
                for replica in self._replicas.get(ref.tensor, ()):
                    blob, piece = replica.part
                    if box := piece.box.overlap(needed):
                        parts[replica._replace(part=Part(blob, piece.part(box)))] = replica
        return parts

    def pattern(self, name: str, op: Op) -> Pattern:
        return self._patterns.get(name) or PATTERNS[op.dtype]

    def check_values(self, tallies: Mapping[str, Tally], scanner: Scanner) -> None:
        """Refuse the damage that these show. Each may be of only a part of its tensor."""
        accepted = self._plan.request.accept
        found = [one for one in damage.find(self._written, tallies) if not gaps.is_accepted(one.kind, accepted)]
        if not found:
            return
        damaged = [one for one in found if one.kind != gap_names.ZEROS]
        # Some rows of a sound matrix may be zero, so only the whole of it can tell.
        wiped = [one.stored for one in found if one.kind == gap_names.ZEROS]
        damaged += damage.find(self._written, self._whole_tallies(wiped, scanner))
        gaps.require_accepted(inputs.traced(self._plan, damaged, [], scanner), accepted)

    def _whole_tallies(self, names: list[str], scanner: Scanner) -> dict[str, Tally]:
        source = self._plan.source
        recipes = scanner.ready({name: self._plan.recipes[name] for name in names}, source)
        patterns = {name: self.pattern(name, recipe.op) for name, recipe in recipes.items()}
        batches = scans.whole(recipes, scanner.budget, source)
        return scanner.scan(functools.partial(_tally_of, patterns), batches, "Tracing damage")


def _tensors_read(plan: Plan) -> set[str]:
    """The stored tensors that any of the target's is made from."""
    return {tensor for name in plan.recipes for _, tensor in plan.recipes.inputs(name)}


def _tally_of(patterns: Mapping[str, Pattern], want: Want, box: Box, fetch: Fetch) -> Tally:
    return tally(want.op.apply(box, fetch), box, patterns[want.purpose])
