"""Adam's state in a DCP folder, under its parameters' names, as torch's get_optimizer_state_dict gives it."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import ADAM, Optimizer, State, Training
from reshard.checkpoint.tensors import Stored
from reshard.containers import dcp
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array, Arrays, Sharded
from reshard.errors import InputError, StorageError, some
from reshard.formats.format import Files
from reshard.formats.trainers.save import unwrapped
from reshard.formats.trainers.state import Open, SavedState, saved_optimizer
from reshard.formats.trainers.torch_state import MOMENTS, STEP, plain, require_adam, step_in
from reshard.storage import Reader
from reshard.storage.parallel import for_each

KIND = "by name"
OVERLAY = "optimizer"  # the name of a store that holds the state apart from the weights
# torchtitan has a group for each parameter, under its name. torch itself numbers them.
_KEY = re.compile(r"(?P<optimizer>(.*?\.)??)(?P<part>state|param_groups)\.(?P<owner>.+)\.(?P<name>\w+)")
# From the folder of weights to the one beside it that has the state: accelerate's, and miles'.
_BESIDE = {r"pytorch_model_fsdp_([0-9]+)": r"optimizer_\1", r"model": "optimizer"}


class _KeysByOwner(NamedTuple):
    """The index's key of each value, by its parameter or group, and then by its name."""

    state: dict[str, dict[str, str]]
    groups: dict[str, dict[str, str]]


def optimizer_in(
    store: Reader, index: dcp.Index, keys: Iterable[str], open: Open, arrays: Arrays, trainer: str
) -> Optimizer | None:
    """The state of these arrays: under these keys of their own index, or else in a folder beside theirs."""
    of_state = [key for key in keys if _KEY.fullmatch(key)]
    if not of_state:
        return _beside(store, open, arrays, trainer)
    chunks = [chunk for key in of_state if key in index.tensors for chunk in index.tensors[key].chunks]
    nbytes = sum(chunk.blob.length for chunk in chunks)
    return saved_optimizer(open, arrays, trainer, KIND, nbytes, lambda _: _read(store, index, of_state, trainer))


def _beside(weights: Reader, open: Open, arrays: Arrays, trainer: str) -> Optimizer | None:
    store, files = _folder_beside(weights)
    if dcp.INDEX not in files:
        return None

    def read_saved(_: object) -> SavedState:
        index = dcp.read_index(store, files)
        return _read(store, index, [*index.tensors, *index.objects], trainer)

    nbytes = sum(info.size for info in files.values())
    optimizer = saved_optimizer(open, arrays, trainer, KIND, nbytes, read_saved)

    def read(stored: Mapping[str, Stored]) -> State:
        state = optimizer.read(stored)
        tensors = {name: tensor._replace(overlay=OVERLAY) for name, tensor in state.tensors.items()}
        return state._replace(tensors=tensors, folders={OVERLAY: (store, files)})

    return optimizer._replace(read=read)


def _folder_beside(weights: Reader) -> tuple[Reader, Files]:
    name = weights.url.rpartition("/")[2]
    for pattern, template in _BESIDE.items():
        if match := re.fullmatch(pattern, name):
            with contextlib.suppress(StorageError):  # the user's keys may open the folder of weights alone
                store = weights.child("..").child(match.expand(template))
                return store, store.files()
    return weights, {}


def _read(store: Reader, index: dcp.Index, keys: list[str], trainer: str) -> SavedState:
    saved = _by_owner(keys)
    if not saved.state:
        raise InputError("The optimizer has not made a step yet.")
    if any(owner.isdigit() for owner in saved.state):
        raise InputError("It numbers its parameters and names none. Save what get_optimizer_state_dict gives.")
    moments: dict[str, dict[str, Array]] = {role: {} for role in ADAM.moments}
    for owner, by_name in saved.state.items():
        require_adam(by_name)
        for name, role in MOMENTS.items():
            if by_name[name] not in index.tensors:
                raise InputError(f"{by_name[name]} is not a tensor.")
            moments[role][owner] = Sharded.of_chunks(*index.tensors[by_name[name]])
    steps = for_each(store, lambda by_name: _step(store, index, by_name[STEP]), list(saved.state.values()))
    distinct: list[dict[str, Any]] = []
    for group in for_each(store, lambda by_name: _group(store, index, by_name), list(saved.groups.values())):
        if group not in distinct:
            distinct.append(group)
    groups = [group | {STEP: step} for group in distinct for step in sorted(set(steps))]
    training = Training(groups, None, None, {}, 0, trainer)
    return SavedState({role: unwrapped(by_key) for role, by_key in moments.items()}, training)


def _by_owner(keys: list[str]) -> _KeysByOwner:
    saved = _KeysByOwner({}, {})
    optimizers = set()
    for match in filter(None, map(_KEY.fullmatch, keys)):
        optimizers.add(match["optimizer"])
        part = saved.state if match["part"] == "state" else saved.groups
        part.setdefault(match["owner"], {})[match["name"]] = match.string
    if len(optimizers) > 1:
        raise InputError(f"It is that of several optimizers: {some(sorted(optimizers))}.")
    return saved


def _step(store: Reader, index: dcp.Index, key: str) -> int:
    step: Blob | float | None = None
    if key in index.objects:
        step = dcp.read_object(store, index.objects[key]).value
    elif index.tensors[key].chunks:
        step = index.tensors[key].chunks[0].blob
    if not isinstance(step, Blob | int | float):
        raise InputError(f"{key} is not a number.")
    return step_in(store, step)


def _group(store: Reader, index: dcp.Index, keys: Mapping[str, str]) -> dict[str, Any]:
    group = {}
    for name, key in keys.items():
        if name in ("params", "param_names"):
            continue
        if key not in index.objects:
            raise InputError(f"{key} is a tensor, and reshard copies only numbers and text.")
        group[name] = plain(dcp.read_object(store, index.objects[key]).value, key)
    return group
