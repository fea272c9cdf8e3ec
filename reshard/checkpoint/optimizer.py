"""What a checkpoint holds so that training can go on: the optimizer's tensors, and the run's progress."""

import functools
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.tensors import LogicalTensor, Stored
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.pieces import Piece
from reshard.storage import FileInfo, Reader

# A role follows a weight's logical name, and names a tensor of its state, in the weight's shape.
MASTER = "#master"
MEGATRON = "Megatron"


class Algorithm(NamedTuple):
    """An optimizer, by what it keeps for each weight that it trains."""

    name: str
    moments: tuple[str, ...]  # the roles besides the master weight, named as in torch's state dict

    @property
    def roles(self) -> tuple[str, ...]:
        return (MASTER, *self.moments)


ADAM = Algorithm("Adam", ("#exp_avg", "#exp_avg_sq"))
LION = Algorithm("Lion", ("#exp_avg",))
MUON = Algorithm("Muon", ("#momentum_buffer",))
ALGORITHMS = (ADAM, LION, MUON)
# Every role that there is. A weight has those that the checkpoint holds for it, and a frozen one has none.
KNOWN_ROLES = tuple(dict.fromkeys(role for algorithm in ALGORITHMS for role in algorithm.roles))


class Training(NamedTuple):
    """The state that is not tensors, as one trainer holds it. None of it depends on the layout."""

    groups: list[dict[str, Any]]  # the parameter groups, each with the step
    scaler: dict[str, Any] | None
    scheduler: dict[str, Any] | None
    samples: dict[str, int]  # consumed and skipped, under the names of Megatron's args
    operations: float
    trainer: str = MEGATRON  # the title of the format whose groups, scaler and scheduler these are
    own: Any = None  # whatever else that trainer needs to resume
    settings: Mapping[str, Any] = {}  # its arguments that choose the optimizers, where those are not Adam for all


class Inferred(NamedTuple):
    """One rank's share of a parameter, whose state was found by position and not by name."""

    key: str
    size: int
    pieces: list[Piece]  # of the weights, from the share's own start
    exact: bool = True  # whether the weights are their saved masters, rounded. Not so if those were rounded too


class State(NamedTuple):
    tensors: dict[str, LogicalTensor]
    inferred: list[Inferred]  # to be proved before the tensors are trusted
    training: Training
    own_settings: tuple[str, ...] = ()  # what else another trainer would not take over, for people
    dtype: str | None = None  # in which the run computed, where its saved weights are the masters
    folders: Mapping[str, tuple[Reader, dict[str, FileInfo]]] = {}  # the overlays that hold any of it


class Optimizer(NamedTuple):
    """Optimizer state that is known to be there, and has not been read."""

    kind: str
    bytes: int
    experts_apart: bool  # whether the experts have an optimizer of their own
    read: Callable[[Mapping[str, Stored]], State]  # for these weights
    stale: str = ""  # why it cannot go with the weights: they are edited, or it was saved apart from them
    trainer: str = MEGATRON
    name: str = ADAM.name

    def summary(self) -> dict[str, Any]:
        return {"name": self.name, "kind": self.kind, "bytes": self.bytes}


def adam_bytes(dtype: str) -> int:
    """The memory of Adam's state for one weight of this type. An fp32 weight is its own master."""
    roles = len(ADAM.moments if dtype == "fp32" else ADAM.roles)
    return roles * SIZE["fp32"]


def is_count(value: object) -> bool:
    """Whether a saved value can count steps or samples. Some optimizers count in floats."""
    return isinstance(value, int | float) and type(value) is not bool and 0 <= value < 2**63 and value == int(value)


def is_state(name: str) -> bool:
    return name.endswith(KNOWN_ROLES)


def split_role(name: str) -> tuple[str, str]:
    """The weight that a tensor belongs to, and its role there. A weight itself has the empty role."""
    if not is_state(name):
        return name, ""
    start = name.rindex("#")
    return name[:start], name[start:]


def roles_of(weight: str, names: Container[str]) -> tuple[str, ...]:
    """The roles in which these tensors hold state for a weight."""
    return tuple(role for role in KNOWN_ROLES if weight + role in names)


def roles_by_weight(names: Iterable[str]) -> dict[str, frozenset[str]]:
    """The roles of each weight that has state among these tensors."""
    found: dict[str, frozenset[str]] = {}
    shared: dict[frozenset[str], frozenset[str]] = {}  # a large model has 100,000 weights, and a few sets
    for name in names:
        weight, role = split_role(name)
        if role:
            roles = found.get(weight, frozenset()) | {role}
            found[weight] = shared.setdefault(roles, roles)
    return found


def algorithm_of(roles: Iterable[str], among: Iterable[Algorithm] = ALGORITHMS) -> Algorithm | None:
    """The optimizer that keeps exactly the moments among these roles."""
    moments = set(roles) - {MASTER}
    return next((algorithm for algorithm in among if moments == set(algorithm.moments)), None)


def require_algorithms(names: Iterable[str], among: Collection[Algorithm]) -> None:
    """Refuse state that is not whole for one of these optimizers.

    Roles alone cannot tell Lion's state from Adam's that lost a moment, so a reader says which the run had.
    """
    fits = functools.cache(lambda roles: algorithm_of(roles, among))
    for weight, roles in roles_by_weight(names).items():
        if not fits(roles):
            held = " and ".join(role.removeprefix("#") for role in KNOWN_ROLES if role in roles)
            wanted = " or ".join(f"{algorithm.name}'s" for algorithm in among)
            raise InputError(f"It holds {held} for {weight}, which is not {wanted} state.")
