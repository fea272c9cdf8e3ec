"""What a run's own checkpoint holds beside its model and its optimizer, which only some targets can keep."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from reshard.checkpoint.optimizer import split_role
from reshard.checkpoint.tensors import LogicalTensor
from reshard.gaps import Gap

# After the name of the embedding or the head: its rows past the vocabulary. They are trained, and have state too.
PADDING_ROWS = "#padding"


class Rng(NamedTuple):
    """The state of every rank's random generators."""

    states: Mapping[tuple[int, int, int], bytes]  # by PP, TP and DP rank, each as a torch.save file
    dp: int  # counting context parallelism. 0 if it is not recorded, and one rank stands for all


class RunState(NamedTuple):
    padding: Mapping[str, LogicalTensor] = {}
    read_rng: Callable[[], Rng] | None = None  # it raises an InputError with the cause alone
    gaps: tuple[Gap, ...] = ()  # for a job that keeps the optimizer's state


def is_padding(name: str) -> bool:
    """Whether it names rows that pad the vocabulary, or their state."""
    weight, _ = split_role(name)
    return weight.endswith(PADDING_ROWS)
