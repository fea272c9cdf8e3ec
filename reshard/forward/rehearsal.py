"""Find what would stop a forward check before any weight is read: one rank builds both models, without weights."""

from collections.abc import Callable

from reshard.dtypes import DTYPES
from reshard.errors import InputError
from reshard.forward import sizing
from reshard.forward.group import Group
from reshard.forward.mcore.saved import as_saved
from reshard.forward.records import Run
from reshard.forward.request import Side
from reshard.forward.session import Session
from reshard.layout import Layout


def rehearse(group: Group, a: Side, b: Side, runs: tuple[Run, Run], log: Callable[[str], None]) -> Session:
    """`b` need not be written yet: only the settings that come with it are used. `a` is left open."""
    a, _ = as_saved(a)
    session = Session(group, 1, group.capacity().gpus > 0)
    for warning in session.warnings:
        log(f"warning: {warning}")
    for side, run in zip((a, b), runs, strict=True):
        session.everywhere("rehearse", side, run, group.meeting_point())
    session.open(a, Run(Layout(), 1))
    return session


def require_room(session: Session, side: Side, run: Run) -> None:
    machine = session.machines[0]
    free, where = (machine.free, "") if machine.gpu_free is None else (machine.gpu_free, "the GPU of ")
    need = sizing.step_elements(side) * DTYPES[run.dtype].size // run.layout.tp
    if need > free:
        raise InputError(
            f"A rank of the forward check holds {need / 2**30:.1f} GiB at once, and {where}{machine.name} has "
            f"{free / 2**30:.1f} GiB free. {'Use --device cpu' if where else 'Free some'}, or use a larger machine."
        )


def require_source(session: Session, side: Side, prompt: str | None) -> None:
    """A conversion's target gets its tokenizer from the source, and cannot pass where the source does not load."""
    if prompt is not None:
        session.first("prompt", (side,), prompt)
    if problems := session.problems:
        raise InputError(
            f"The forward check cannot load {side.store.url}. {problems[0].message} Repair it, or use --verify bytes."
        )
