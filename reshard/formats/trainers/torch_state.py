"""The parts of a torch optimizer's state dict, as a pickle gives them. Each error gives the cause alone."""

import math
from collections.abc import Collection
from typing import Any, NoReturn

from reshard.checkpoint.optimizer import ADAM, is_count
from reshard.containers import unpickle
from reshard.containers.blob import Blob
from reshard.containers.elements import read_elements
from reshard.containers.plain import as_builtins
from reshard.dtypes import numeric
from reshard.errors import InputError, some
from reshard.storage import Reader

STEP = "step"
MOMENTS = {role.removeprefix("#"): role for role in ADAM.moments}  # the role of each of torch's names
_OMEGACONF_LIST = "omegaconf.listconfig.ListConfig"  # betas, straight from a job's config


def require_adam(names: Collection[str]) -> None:
    """Refuse one parameter's state unless it has these names: Adam's, all and no more."""
    if set(names) != {STEP, *MOMENTS}:
        raise InputError(f"It holds {some(map(str, names)) or 'nothing'} for a parameter, which is not Adam's state.")


def step_in(store: Reader, step: Blob | float) -> int:
    """A parameter's count of steps, which torch keeps in a tensor of one float."""
    if isinstance(step, Blob):
        if math.prod(step.shape) != 1:
            raise InputError(f"A step in {store.name(step.path)} has the shape {list(step.shape)}.")
        step = float(read_elements(store, step).view(numeric(step.dtype))[0])
    if not is_count(step):
        raise InputError(f"It has made {step} steps.")
    return int(step)


def plain(value: Any, what: str) -> Any:
    """The value as numbers, text and containers of those, which can be pickled again. `what` begins the refusal."""

    def other(item: Any) -> list[Any]:
        name = unpickle.qualname(item)
        nodes = unpickle.fields(item).get("_content")
        if name != _OMEGACONF_LIST or not isinstance(nodes, list):
            refuse(item)
        return [as_builtins(unpickle.fields(node).get("_val", node), refuse) for node in nodes]

    def refuse(item: Any) -> NoReturn:
        name = unpickle.qualname(item) or type(item).__name__
        raise InputError(f"{what} holds a {name[:80]}, and reshard copies only numbers and text.")

    return as_builtins(value, other)
