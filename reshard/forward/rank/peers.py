"""The ranks that work on one step together."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from reshard.forward.rank.tensors import Tensor


class Peers(NamedTuple):
    """One pipeline stage's ranks. They form replicas, each of which could run a layer but for its experts."""

    group: Any = None  # torch's process group, or None for all ranks
    size: int = 1
    first: int = 0  # the rank of the first of them
    replica: int = 0  # this rank's
    replicas: int = 1
    member: int = 0  # this rank's place in its replica, which is its TP rank

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of everybody's tensor, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def largest(self, number: int, device: Any) -> int:
        if self.size == 1:
            return number
        tensor = torch.tensor([number], device=device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return int(tensor)

    def from_first(self, tensors: list[Tensor], device: Any) -> list[Tensor]:
        """The first rank's tensors, on every rank. The others need not know how many there are, or their shapes."""
        if self.size == 1:
            return tensors
        is_first = dist.get_rank() == self.first
        message = [[tensor.cpu() for tensor in tensors] if is_first else []]
        dist.broadcast_object_list(message, self.first, self.group)
        return [tensor.to(device) for tensor in message[0]]


def all_as_replicas(ranks: int) -> Peers:
    """The peers of a side that has no layout, so that each of its ranks is a replica."""
    if ranks == 1:  # which forms no process group
        return Peers()
    return Peers(size=ranks, replica=dist.get_rank(), replicas=ranks)
