"""The forward check, on local processes or on Ray. torch is imported by the ranks, never by the caller."""

import contextlib
from collections.abc import Callable
from typing import Any

from reshard.errors import InputError
from reshard.forward import check, rehearsal, sizing
from reshard.forward.device import missing_frameworks, require_frameworks
from reshard.forward.group import Group
from reshard.forward.local import LocalGroup
from reshard.forward.request import Side


def require_forward(executor: str = "local") -> None:
    """Raise if the frameworks are missing. On Ray only the ranks need them: see rehearse_forward."""
    if executor != "ray":
        require_frameworks()


def rehearse_forward(
    a: Side,
    b: Side,
    *,
    executor: str,
    device: str,
    dtype: str,
    prompt: str | None,
    converting: bool,
    log: Callable[[str], None],
) -> None:
    """Raise what would stop the check. This takes one rank for some seconds, and has no node launched for it."""
    with open_group(executor, log, device) as group:
        runs = sizing.plan_pair(a, b, dtype, group.capacity())
        if group.is_ready(max(run.ranks for run in runs)):
            log("Forward check: building both models without their weights")
            session = rehearsal.rehearse(group, a, b, runs, log)
            for side, run in zip((a, b), runs, strict=True):
                rehearsal.require_room(session, side, run)
            if converting:
                rehearsal.require_source(session, a, prompt)
            return
    if missing_frameworks():
        log("Forward check: nothing can be tried in advance, since no node is free for a rank yet")
        return
    log("Forward check: no node is free for a rank yet, so both models are built here, without their weights")
    with LocalGroup("cpu") as here:
        session = rehearsal.rehearse(here, a, b, runs, log)
        if converting:
            rehearsal.require_source(session, a, prompt)


def check_forward(
    a: Side,
    b: Side,
    *,
    executor: str,
    device: str = "auto",
    dtype: str = "fp32",
    prompt: str | None = None,
    log: Callable[[str], None],
) -> dict[str, Any]:
    """Whether b computes what a does. A difference is a result; docs/forward-check.md lists the keys."""
    require_forward(executor)
    check.require_dtype(dtype)
    with open_group(executor, log, device) as group:
        return check.check(group, a, b, dtype, prompt, log)


def open_group(
    executor: str, log: Callable[[str], None], device: str = "auto"
) -> contextlib.AbstractContextManager[Group]:
    if executor == "local":
        return LocalGroup(device)
    if executor == "ray":
        from reshard_actors.verifiers import ray_group  # Ray is slow to import

        return ray_group(log, device)
    raise InputError(f"There is no executor {executor!r}. Use ray or local.")
