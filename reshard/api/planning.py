"""The steps from an opened source to a plan that `convert`, `plan` and `open` share."""

import dataclasses

from reshard import gap_names, gaps
from reshard.api.options import Options
from reshard.checkpoint import precision
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.record import accepted_before
from reshard.errors import InputError
from reshard.formats.format import Format
from reshard.planner.budget import Budget
from reshard.planner.plan import Plan, make_plan
from reshard.run.checks.distance import are_equal
from reshard.sources.guessing import with_advice


def planned(source: Checkpoint, to: Format, asked: Options, budget: Budget) -> Plan:
    """The plan for this source. Its request also accepts what was accepted when reshard wrote the source."""
    request = asked.request
    asked.require_rope_order_applies(source.format, to.name)
    if to.ranks:  # --family leads only to Megatron's formats
        source = with_advice(source)
    source.model.require(to.name, request.dtype)
    with_masters = request.from_master or (source.optimizer and request.optimizer_for(source, to) == "keep")
    if source.files and not with_masters:
        # These few small tensors are all that a plan reads beyond headers: their values decide their type.
        shifts = precision.shifts(source, to.encodings(source.model, request.writing))
        if shifts and are_equal(source, shifts, budget):
            source = precision.with_exact_shifts(source, shifts)
    plan = make_plan(source, to, request, budget)
    plan.request = dataclasses.replace(request, accept=(*request.accept, *_recorded(plan)))
    if source.model.family.guess:
        from reshard.api import _proof  # which imports the forward check

        _proof.require_nothing_left_out(plan)
    return plan


def accepted_plan(asked: Options, source: Checkpoint, to: Format, budget: Budget) -> Plan:
    """The plan, unless it leaves a choice open or has a difference that the user has not accepted."""
    plan = planned(source, to, asked, budget)
    if plan.target.undecided:
        raise InputError(plan.target.undecided)
    gaps.require_accepted(plan.gaps, plan.request.accept)
    require_applicable(asked, plan)
    return plan


def _recorded(plan: Plan) -> list[str]:
    """The differences between a config and its loader that stay accepted, until an edit or a run changes the model."""
    of_settings = gaps.names(plan.target.gaps)
    if not of_settings or plan.source.edits or plan.source.model.origin.from_a_run:
        return []
    return [name for name in accepted_before(plan.source.store) if name in of_settings]


def require_applicable(asked: Options, plan: Plan) -> None:
    """Refuse a needless --accept. Only some of a run's iterations may need it, so those are judged at the end."""
    if asked.request.accept and not asked.one_of_several:
        later = [*gap_names.FOUND_LATE, *accepted_before(plan.source.store)]
        gaps.require_applicable(plan.gaps, asked.request.accept, later)
