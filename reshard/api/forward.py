"""The forward check, on local processes or on Ray. torch is imported by the ranks, never by the caller."""

import contextlib
from collections.abc import Callable
from typing import Any

from reshard.errors import InputError
from reshard.forward import check
from reshard.forward.device import require_frameworks
from reshard.forward.group import Group
from reshard.forward.local import LocalGroup
from reshard.forward.request import Side


def require_forward(executor: str = "local") -> None:
    """Raise if the frameworks are missing. On Ray only the ranks need them, and each looks when it starts."""
    if executor != "ray":
        require_frameworks()


def check_forward(
    a: Side, b: Side, *, executor: str, dtype: str = "fp32", prompt: str | None = None, log: Callable[[str], None]
) -> dict[str, Any]:
    """Whether b computes what a does. A difference is a result; docs/forward-check.md lists the keys."""
    require_forward(executor)
    check.require_dtype(dtype)
    with open_group(executor, log) as group:
        return check.check(group, a, b, dtype, prompt, log)


def open_group(executor: str, log: Callable[[str], None]) -> contextlib.AbstractContextManager[Group]:
    if executor == "local":
        return LocalGroup()
    if executor == "ray":
        from actors.verifiers import ray_group  # Ray is slow to import

        return ray_group(log)
    raise InputError(f"There is no executor {executor!r}. Use ray or local.")
