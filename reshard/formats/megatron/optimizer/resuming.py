"""What a target holds beside its state's tensors, so that a job resumes the run."""

import struct
from typing import Any

from reshard.checkpoint.optimizer import Training
from reshard.checkpoint.target import Contents
from reshard.containers import pickler
from reshard.errors import InputError
from reshard.formats.megatron.optimizer import adopted
from reshard.formats.megatron.optimizer.algorithms import DISTRIBUTED, Algorithms, algorithms_of
from reshard.formats.megatron.optimizer.links import Group, links
from reshard.formats.megatron.optimizer.precision import REMAINDERS, StatePrecision, precision_of
from reshard.formats.megatron.optimizer.roles import FULLY_RESHARDABLE
from reshard.formats.megatron.optimizer.state_dict import COMMON_STEP, LINK_KIND, RUN_KIND, SCALER
from reshard.layout import Layout

Records = list[tuple[str, bytes]]
_SCALE = "scale"
WHOLE_MASTERS = (
    "The state has whole master weights, where Megatron-LM's precision-aware optimizer would ask for remainders. So "
    "resume without --use-precision-aware-optimizer, or with store_param_remainders off."
)


def resumed_args(training: Training) -> dict[str, Any]:
    args = {**training.samples, "no_save_optim": False, DISTRIBUTED: True, **training.settings}
    return args | adopted.saved_args(training)


def precision_args(contents: Contents, by_position: bool) -> dict[str, Any]:
    """The target's record of how the run's optimizer holds its state. Only state `by_position` has remainders."""
    precision = precision_of(contents.saved_run)
    if by_position and not precision.remainders:  # the values showed what no setting did
        precision = StatePrecision(aware=True, narrow=precision.narrow)
    if precision.remainders and not by_position:
        return precision.args() | {REMAINDERS: False}
    return precision.args()


def precision_notes(contents: Contents, by_position: bool) -> list[str]:
    """What the user of a target should know about the job that loads it."""
    if by_position:
        return [
            "A job that keeps remainders loads only dp_reshardable state, so the target suits this one layout, with "
            "the buckets that `reshard args` gives. Its DP is free."
        ]
    if contents.training and precision_of(contents.saved_run).keeps_remainders(contents.main_dtype):
        return [WHOLE_MASTERS]
    return []


def optimizer_entry(groups: list[Group], scaler: dict[str, Any] | None) -> tuple[dict[str, Any], Records]:
    """The state dict of one optimizer, without its parameters' tensors, and the records of its archive."""
    state_dict: dict[str, Any] = {"param_groups": [_without(group, COMMON_STEP) for group in groups]}
    records = []
    if step := next((group[COMMON_STEP] for group in groups if COMMON_STEP in group), None):
        records.append((COMMON_STEP, struct.pack("<f", step)))
        state_dict["state"] = {COMMON_STEP: pickler.tensor(COMMON_STEP, "fp32", ())}
    entry: dict[str, Any] = {"optimizer": state_dict}
    if scaler and _SCALE in scaler:
        records.append((_SCALE, struct.pack("<f", scaler[_SCALE])))
        scaler = scaler | {_SCALE: pickler.tensor(_SCALE, "fp32", (1,))}
    if scaler is not None:
        entry[SCALER] = scaler
    return entry, records


def _without(group: Group, key: str) -> Group:
    return {name: value for name, value in group.items() if name != key}


def common_entries(
    contents: Contents, training: Training, layout: Layout, metadata: dict[str, object]
) -> tuple[dict[str, Any], Records]:
    """The entries of the common state, and the records of the archive that holds them."""
    algorithms = algorithms_of(training.settings)
    _require_usable_type(contents, algorithms)
    chain = []
    records: dict[str, bytes] = {}
    for link in links(contents, training, layout):
        entry, own_records = optimizer_entry(link.groups, None if link.matrices else training.scaler)
        records.update(own_records)
        if link.distributed:
            entry[LINK_KIND] = FULLY_RESHARDABLE
        elif contents.main_dtype == "fp32":  # with no master weights to add, Megatron saves torch's own dict
            entry = entry["optimizer"]
        chain.append(entry)
    if algorithms.distributed:
        metadata = metadata | {RUN_KIND: FULLY_RESHARDABLE}
    entries = {
        "optimizer": dict(enumerate(chain)) if len(chain) > 1 else chain[0],
        "opt_param_scheduler": training.scheduler,
        "num_floating_point_operations_so_far": training.operations,
        "content_metadata": metadata,
    }
    return entries, list(records.items())


def _require_usable_type(contents: Contents, algorithms: Algorithms) -> None:
    """Megatron refuses these optimizers fp16. In fp32 they take the weights, and would pass over any masters."""
    dtype = contents.main_dtype
    was_fp32 = contents.saved_run.args.get("bf16") is False and not algorithms.distributed
    if algorithms.matrices and dtype != "bf16" and not (dtype == "fp32" and was_fp32):
        raise InputError(
            f"A job in {dtype} cannot resume this run of {algorithms.title}. Leave out --dtype, or give "
            "--optimizer drop."
        )
