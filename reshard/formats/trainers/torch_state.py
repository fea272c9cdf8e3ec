"""The parts of a torch optimizer's state dict, as a pickle gives them. Each error gives the cause alone."""

import math
from collections.abc import Collection
from typing import Any

from reshard.checkpoint.optimizer import ADAM, is_count
from reshard.containers import unpickle
from reshard.containers.blob import Blob
from reshard.containers.elements import read_elements
from reshard.dtypes import numeric
from reshard.errors import InputError, some
from reshard.storage import Reader

STEP = "step"
MOMENTS = {role.removeprefix("#"): role for role in ADAM.moments}  # the role of each of torch's names
_MAX_DEPTH = 16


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


def plain(value: Any, what: str, depth: int = _MAX_DEPTH) -> Any:
    """The value as numbers, text and containers of those, which can be pickled again. `what` begins the refusal."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if not depth:
        raise InputError(f"{what} is nested too deeply.")
    if kind is dict:
        return {plain(key, what, depth - 1): plain(item, what, depth - 1) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(plain(item, what, depth - 1) for item in value)
    name = unpickle.qualname(value)
    nodes = unpickle.fields(value).get("_content")
    if name == "omegaconf.listconfig.ListConfig" and isinstance(nodes, list):  # betas, straight from a job's config
        return [plain(unpickle.fields(node).get("_val", node), what, depth - 1) for node in nodes]
    raise InputError(f"{what} holds a {(name or kind.__name__)[:80]}, and reshard carries only numbers and text.")
