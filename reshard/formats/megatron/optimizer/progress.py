"""Gather the run's progress: parameter groups, step, loss scaler, scheduler and samples."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import Training
from reshard.containers import torchzip, unpickle
from reshard.containers.torchzip import Archive
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.state_dict import groups_of, inner, plain
from reshard.storage import FileInfo, Reader

TRAIN_STATE = "train_state.pt"
_SAMPLES = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
# A loading job finds each of its groups by some of these, and by whether the group is for experts.
_MATCHED_ON = "wd_mult lr_mult is_decoupled_lr max_lr min_lr start_wd end_wd optimizer is_dsa_indexer".split()  # noqa: SIM905
_OF_ONE_RANK = ("params", "step", "is_expert_parallel")


class Saved(NamedTuple):
    """A pickled value, and the archive that holds its tensors."""

    archive: Archive
    value: Any


def read_training(store: Reader, files: Mapping[str, FileInfo], common: Saved, entries: Iterable[Saved]) -> Training:
    """`entries` are the state dicts of every rank's optimizers."""
    groups: dict[str, dict[str, Any]] = {}
    steps = set()
    scalers = []
    for archive, entry in entries:
        for saved in groups_of(entry):
            group = plain(store, archive, {key: value for key, value in saved.items() if key not in _OF_ONE_RANK})
            if groups.setdefault(repr([group.get(key) for key in _MATCHED_ON]), group) != group:
                raise InputError("Two parameter groups that Megatron would take for one have different settings.")
        steps |= {_whole(plain(store, archive, step), "step") for step in _steps(entry)}
        if "grad_scaler" in entry:
            scalers.append(plain(store, archive, entry["grad_scaler"]))
    if len(steps) != 1:
        raise InputError(f"Its parameter groups need one step between them, and have {sorted(steps) or 'none'}.")
    step = steps.pop()
    if any(scaler != scalers[0] for scaler in scalers):
        raise InputError("Its optimizers have different loss scales.")
    if scalers and not (isinstance(scalers[0], dict) and type(scalers[0].get("scale", 1)) in (int, float)):
        raise InputError("Its loss scaler is damaged.")
    scheduler = plain(store, common.archive, common.value.get("opt_param_scheduler", common.value.get("lr_scheduler")))
    if not isinstance(scheduler, dict):
        raise InputError("It lacks the scheduler's state, without which Megatron does not resume.")
    samples, operations = _counters(store, files, common)
    listed = [group | {"step": step} for group in groups.values()]
    return Training(listed, scalers[0] if scalers else None, scheduler, samples, operations)


def _steps(entry: Any) -> list[Any]:
    """Fused Adam counts in its groups, and torch's for each parameter."""
    state = unpickle.fields(inner(entry).get("state"))
    holders = [*groups_of(entry), *state.values(), {"step": state.get("common_step")}]
    found = (unpickle.fields(holder).get("step") for holder in holders)
    return [step for step in found if step is not None]


def _counters(store: Reader, files: Mapping[str, FileInfo], common: Saved) -> tuple[dict[str, int], float]:
    """Newer trainers count in a file of their own, and leave the args as they were at the start."""
    archive = common.archive
    counted = unpickle.fields(common.value.get("args"))
    operations = common.value.get("num_floating_point_operations_so_far", 0)
    if TRAIN_STATE in files:
        archive = torchzip.read_archive(store, TRAIN_STATE, files[TRAIN_STATE])
        counted = unpickle.fields(archive.value)
        operations = counted.get("floating_point_operations_so_far", 0)
    samples = {name: _whole(plain(store, archive, counted.get(name, 0)), name) for name in _SAMPLES}
    operations = plain(store, archive, operations)
    return samples, operations if type(operations) in (int, float) else 0


def _whole(value: Any, name: str) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
        raise InputError(f"Its {name} is {value!r}, which is not a whole number.")
    return int(value)
