"""When a guessed family must be proved, and the differences that may then not be accepted."""

from reshard import gap_names, gaps
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import InputError
from reshard.formats.format import Format
from reshard.formats.hf.format import HF
from reshard.forward.driver.accepted import INSEPARABLE, OMISSIONS
from reshard.forward.request import MEGATRON
from reshard.planner.plan import Plan

UNPROVED = "The family is a guess, which only the forward check proves"
# With any of these accepted, that check would compare less than the model, or need not pass.
_BARRED = {*OMISSIONS, *INSEPARABLE, gap_names.ZEROS, gap_names.NOT_FINITE, gap_names.FAILED_FORWARD_CHECK}
_BARRED.remove(gap_names.AUTO_MAP)


def is_at_stake(source: Checkpoint, to: Format) -> bool:
    """Whether a guess decides what the target computes. Among one framework's own formats, tensors only move."""
    formats = {source.format, to.name}
    only_moves = formats <= set(MEGATRON) or formats == {HF.name}
    return source.model.family.guess is not None and not only_moves


def require_nothing_left_out(plan: Plan) -> None:
    """Refuse a difference that the forward check would leave out if it were accepted, whether or not it is."""
    guess = plan.opened.model.family.guess
    if guess is None or not is_at_stake(plan.opened, plan.format):
        return
    barred = [*_BARRED, *guess.judged]
    for gap in plan.gaps:
        if gaps.is_accepted(gap.name, barred):
            raise InputError(f"{gap.sentence} {UNPROVED}, so that cannot be accepted.")
    for name in plan.request.accept:
        if gaps.is_accepted(name, barred):
            raise InputError(f"{UNPROVED}, so {name} cannot be accepted. Leave that out.")
