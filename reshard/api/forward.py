"""The forward check, on local processes or on Ray. torch is imported by the ranks, never by the caller."""

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any

from reshard.errors import InputError
from reshard.forward import check
from reshard.forward.group import Group
from reshard.forward.local import LocalGroup
from reshard.forward.request import Side

NEEDED = {"torch": "torch", "transformers": "transformers", "megatron": "megatron-core"}


def require_forward() -> None:
    if missing := [package for module, package in NEEDED.items() if importlib.util.find_spec(module) is None]:
        raise InputError(f"Running a model needs {', '.join(missing)}. Run `pip install 'reshard[verify]'`.")


def check_forward(
    a: Side, b: Side, *, executor: str, dtype: str = "fp32", prompt: str | None = None, log: Callable[[str], None]
) -> dict[str, Any]:
    """Whether b computes what a does. A difference is a result; docs/forward-check.md lists the keys."""
    require_forward()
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
