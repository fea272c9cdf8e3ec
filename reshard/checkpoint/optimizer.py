"""What a checkpoint holds so that training can go on: the optimizer's tensors, and the run's progress."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.tensors import LogicalTensor, Stored
from reshard.dtypes import SIZE
from reshard.pieces import Piece

# Each trained tensor has these companions of its logical name, in fp32 and in its own shape.
MASTER = "#master"
ROLES = (MASTER, "#exp_avg", "#exp_avg_sq")


class Training(NamedTuple):
    """The state that is not tensors. None of it depends on the layout."""

    groups: list[dict[str, Any]]  # the parameter groups, each with the step
    scaler: dict[str, Any] | None
    scheduler: dict[str, Any] | None
    samples: dict[str, int]  # consumed and skipped, under the names of Megatron's args
    operations: float


class Inferred(NamedTuple):
    """One rank's share of a parameter, whose state was found by position and not by name."""

    key: str
    size: int
    pieces: list[Piece]  # of the weights, from the share's own start


class State(NamedTuple):
    tensors: dict[str, LogicalTensor]
    inferred: list[Inferred]  # to be proved before the tensors are trusted
    training: Training


class Optimizer(NamedTuple):
    """Optimizer state that is known to be there, and has not been read."""

    kind: str
    bytes: int
    experts_apart: bool  # whether the experts have an optimizer of their own
    read: Callable[[Mapping[str, Stored]], State]  # for these weights
    stale: str = ""  # why it no longer belongs to the weights, after an edit

    def summary(self) -> dict[str, Any]:
        return {"kind": self.kind, "bytes": self.bytes}


def adam_bytes(dtype: str) -> int:
    """The memory of Adam's state for one weight of this type. An fp32 weight is its own master."""
    roles = len(ROLES) - 1 if dtype == "fp32" else len(ROLES)
    return roles * SIZE["fp32"]


def is_state(name: str) -> bool:
    return name.endswith(ROLES)


def split_role(name: str) -> tuple[str, str]:
    """The weight that a tensor belongs to, and its role there. A weight itself has the empty role."""
    if not is_state(name):
        return name, ""
    start = name.rindex("#")
    return name[:start], name[start:]
