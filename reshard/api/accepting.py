"""Which of a plan's gaps the user has accepted: by --accept, or when reshard wrote the source."""

import dataclasses

from reshard import gaps
from reshard.api.options import Options
from reshard.formats.record import accepted_before
from reshard.planner.plan import Plan


def with_accepted(asked: Options, plan: Plan) -> Options:
    """A difference between the source's config and its loader was accepted for these weights, wherever they go."""
    of_settings = gaps.names([*plan.target.gaps, *plan.source.model.origin.gaps])
    if not of_settings:
        return asked
    recorded = [name for name in accepted_before(plan.source.store) if name in of_settings]
    request = dataclasses.replace(asked.request, accept=(*asked.request.accept, *recorded))
    return dataclasses.replace(asked, request=request)


def one_of_several(asked: Options) -> Options:
    return dataclasses.replace(asked, one_of_several=True)


def require_applicable(asked: Options, plan: Plan) -> None:
    """Of a run's iterations, only some may have a gap."""
    if asked.request.accept and not asked.one_of_several:
        later = [*gaps.FOUND_LATE, *accepted_before(plan.source.store)]
        gaps.require_applicable(plan.gaps, asked.request.accept, later)
