"""Read an optimizer's state dict as plain data: parameter groups, step, loss scaler, scheduler and samples."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import Training, is_count
from reshard.containers import torchzip, unpickle
from reshard.containers.plain import read_plain
from reshard.containers.torchzip import Archive
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.algorithms import OPTIMIZER
from reshard.storage import FileInfo, Reader

TRAIN_STATE = "train_state.pt"
COMMON_STEP = "common_step"  # of an optimizer that counts for each parameter
SCALER = "grad_scaler"
LINK_KIND = "param_state_sharding_type"  # how one optimizer of the chain has saved its state
RUN_KIND = "distrib_optim_sharding_type"  # the same, in the save's content_metadata
_SAMPLES = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
# A loading job finds each of its groups by some of these, and by whether the group is for experts.
_MATCHED_ON = "wd_mult lr_mult is_decoupled_lr max_lr min_lr start_wd end_wd optimizer is_dsa_indexer".split()  # noqa: SIM905
_OF_ONE_RANK = ("params", "step", "is_expert_parallel")
# The offloading optimizer copies these classes into each group, and never reads them there.
_CLASSES = ("cpu_optimizer_cls", "gpu_optimizer_cls")


class Pickled(NamedTuple):
    """A pickled value, and the archive that holds its tensors."""

    archive: Archive
    value: Any


def only_item(value: Any) -> dict[str, Any]:
    """The dict that an object of a torch_dist checkpoint holds, which Megatron may have put in a list."""
    if isinstance(value, list) and value:
        value = value[0]
    return unpickle.fields(value)


def chain(optimizer: Any) -> list[Any]:
    """The entry of each chained optimizer. One alone is saved bare."""
    if isinstance(optimizer, dict) and optimizer and all(type(key) is int for key in optimizer):
        return [optimizer[key] for key in sorted(optimizer)]
    return optimizer if isinstance(optimizer, list) else [optimizer]


def inner(entry: Any) -> dict[str, Any]:
    """torch's own state dict. Megatron wraps it, except for a model in fp32 without the distributed optimizer."""
    return unpickle.fields(unpickle.fields(entry).get("optimizer", entry))


def has_groups(entry: Any) -> bool:
    groups = inner(entry).get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, dict) for group in groups)


def groups_of(entry: Any) -> list[dict[str, Any]]:
    if not has_groups(entry):
        raise InputError("Its parameter groups are missing or damaged.")
    return list(inner(entry)["param_groups"])


def for_experts(entry: Any) -> bool:
    return any(group.get("is_expert_parallel") is True for group in groups_of(entry))


def read_training(
    store: Reader,
    files: Mapping[str, FileInfo],
    common: Pickled,
    entries: Collection[Pickled],
    settings: Mapping[str, Any],
) -> Training:
    """The run's progress. `entries` are the state dicts of every rank's optimizers."""
    if OPTIMIZER in settings:
        groups = _groups_of_several(store, entries, settings)
    else:
        groups = _distinct_groups(store, entries)
        step = _one_step(store, entries)
        groups = [group | {"step": step} for group in groups]
    scaler = _one_scaler(store, entries)
    saved_scheduler = common.value.get("opt_param_scheduler", common.value.get("lr_scheduler"))
    scheduler = read_plain(store, common.archive, saved_scheduler)
    if not isinstance(scheduler, dict):
        raise InputError("It lacks the scheduler's state, without which Megatron does not resume.")
    samples, operations = _counters(store, files, common)
    return Training(groups, scaler, scheduler, samples, operations, settings=settings)


def is_for_matrices(group: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Whether a group is of the first of a run's two optimizers. Those of the second bear its name."""
    return OPTIMIZER in settings and group.get("optimizer") in (None, settings[OPTIMIZER])


def _groups_of_several(store: Reader, entries: Iterable[Pickled], settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each group with its step as its own optimizer counts it: in the groups, for each parameter, or not at all."""
    by_optimizer: dict[bool, list[Pickled]] = {}
    for entry in entries:
        matrices = any(is_for_matrices(group, settings) for group in groups_of(entry.value))
        by_optimizer.setdefault(matrices, []).append(entry)
    groups = []
    for own in by_optimizer.values():
        counted = {}
        if any(_steps(entry.value) for entry in own):
            by_parameter = any(COMMON_STEP in unpickle.fields(inner(entry.value).get("state")) for entry in own)
            counted[COMMON_STEP if by_parameter else "step"] = _one_step(store, own)
        groups += [group | counted for group in _distinct_groups(store, own)]
    return groups


def _distinct_groups(store: Reader, entries: Iterable[Pickled]) -> list[dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for archive, entry in entries:
        for saved in groups_of(entry):
            settings = {key: value for key, value in saved.items() if key not in _OF_ONE_RANK + _CLASSES}
            group = read_plain(store, archive, settings)
            identity = repr([group.get(key) for key in _MATCHED_ON])
            if groups.setdefault(identity, group) != group:
                raise InputError("Two parameter groups that Megatron would take for one have different settings.")
    return list(groups.values())


def _one_step(store: Reader, entries: Iterable[Pickled]) -> int:
    steps = set()
    for archive, entry in entries:
        for step in _steps(entry):
            steps.add(_whole(read_plain(store, archive, step), "step"))
    if len(steps) != 1:
        raise InputError(f"Its parameter groups need one step between them, and have {sorted(steps) or 'none'}.")
    return steps.pop()


def _one_scaler(store: Reader, entries: Iterable[Pickled]) -> dict[str, Any] | None:
    scalers = [read_plain(store, archive, entry[SCALER]) for archive, entry in entries if SCALER in entry]
    if not scalers:
        return None
    first = scalers[0]
    if any(scaler != first for scaler in scalers):
        raise InputError("Its optimizers have different loss scales.")
    if not isinstance(first, dict) or type(first.get("scale", 1)) not in (int, float):
        raise InputError("Its loss scaler is damaged.")
    return first


def _steps(entry: Any) -> list[Any]:
    """Fused Adam counts in its groups, and torch's for each parameter."""
    state = unpickle.fields(inner(entry).get("state"))
    holders = [*groups_of(entry), *state.values(), {"step": state.get(COMMON_STEP)}]
    steps = (unpickle.fields(holder).get("step") for holder in holders)
    return [step for step in steps if step is not None]


def _counters(store: Reader, files: Mapping[str, FileInfo], common: Pickled) -> tuple[dict[str, int], float]:
    """Newer trainers count in a file of their own, and leave the args as they were at the start."""
    archive = common.archive
    counted = unpickle.fields(common.value.get("args"))
    operations = common.value.get("num_floating_point_operations_so_far", 0)
    if TRAIN_STATE in files:
        archive = torchzip.read_archive(store, TRAIN_STATE, files[TRAIN_STATE])
        counted = unpickle.fields(archive.value)
        operations = counted.get("floating_point_operations_so_far", 0)
    samples = {name: _whole(read_plain(store, archive, counted.get(name, 0)), name) for name in _SAMPLES}
    operations = read_plain(store, archive, operations)
    return samples, operations if type(operations) in (int, float) else 0


def _whole(value: Any, name: str) -> int:
    if not is_count(value):
        raise InputError(f"Its {name} is {value!r}, which is not a whole number.")
    return int(value)
