"""Read one rank file's state of the non-distributed optimizer, which numbers its parameters group by group."""

from collections import deque
from typing import Any

from reshard.checkpoint.optimizer import MASTER
from reshard.containers import unpickle
from reshard.containers.blob import Blob
from reshard.containers.torchzip import Archive
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.roles import SUFFIX
from reshard.formats.megatron.optimizer.shares import Gatherer, Run, Share
from reshard.formats.megatron.optimizer.state_dict import for_experts, groups_of, inner

Queue = deque[dict[str, Blob]]


def gather(archive: Archive, entries: list[Any], shares: list[Share], gatherer: Gatherer) -> None:
    """A group keeps the model's order, so each parameter is next in one of them: the one that has its shape next."""
    queues: dict[bool, list[Queue]] = {False: [], True: []}
    for entry in entries:
        queues[for_experts(entry)] += _queues(archive, entry)
    for share in shares:
        own = queues[share.expert and bool(queues[True])]
        queue = next((queue for queue in own if queue and queue[0][MASTER].shape == share.shape), None)
        if queue is None:
            raise InputError(f"{archive.name} has no state for {share.key!r}, which may have been frozen.")
        gatherer.add(share, 0, {suffix: [Run(0, blob)] for suffix, blob in queue.popleft().items()})
    if any(queues[False] + queues[True]):
        raise InputError(f"{archive.name} has state for more parameters than its model has.")


def _queues(archive: Archive, entry: Any) -> list[Queue]:
    state: dict[Any, Any] = unpickle.fields(inner(entry).get("state"))
    numbers = [group.get("params") for group in groups_of(entry)]
    masters = entry.get("fp32_from_fp16_params")
    if _lengths(masters) is None or _lengths(masters) != _lengths(numbers):
        raise InputError(f"{archive.name} has no master weight for some parameters, so nothing can prove their order.")
    queues = []
    for group, weights in zip(numbers, masters, strict=True):
        queue: Queue = deque()
        for number, master in zip(group or (), weights, strict=True):
            saved = unpickle.fields(state.get(number) if type(number) is int else None) | {"param": master}
            tensors = {name: value for name, value in saved.items() if name != "step"}
            alike = all(
                isinstance(t, unpickle.Tensor) and t.shape == getattr(master, "shape", 0) for t in tensors.values()
            )
            if tensors.keys() != SUFFIX.keys() or not alike:
                raise InputError(f"{archive.name} does not hold both of Adam's moments for each parameter.")
            queue.append({SUFFIX[name]: archive.blob(tensor) for name, tensor in tensors.items()})
        queues.append(queue)
    return queues


def _lengths(lists: Any) -> list[int] | None:
    nested = isinstance(lists, list) and all(isinstance(item, list) for item in lists)
    return [len(item) for item in lists] if nested else None
