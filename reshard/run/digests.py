"""Take digests of what a checkpoint holds, through its own headers, and compare them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from reshard.digest import MODULUS, digest
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.stored import Replica, Stored
from reshard.planner import probes
from reshard.planner.budget import Budget
from reshard.planner.probes import Key
from reshard.planner.reads import Batch
from reshard.progress import Progress
from reshard.run.executor import Executor
from reshard.run.mover.stream import Traffic, stream
from reshard.run.mover.worker import Task, Worker

T = TypeVar("T")


@dataclass(frozen=True)
class DigestTask:
    batch: Batch
    band: int

    def run(self, worker: Worker) -> tuple[dict[Key, int], Traffic]:
        sums: Counter[Key] = Counter()
        traffic = Traffic()
        for want, box, fetch in stream(self.batch, worker, self.band, traffic):
            sums[want.purpose] += digest(want.op.apply(box, fetch), box)
        return sums, traffic


class Survey(NamedTuple):
    digests: dict[str, int]
    unequal: list[Replica]  # the copies that differ from their first
    traffic: Traffic


@dataclass(frozen=True)
class Digester:
    executor: Executor
    budget: Budget
    progress: Progress

    def each(
        self, task: Callable[[Batch, int], Task[tuple[T, Traffic]]], batches: list[Batch], label: str, total: Traffic
    ) -> Iterator[T]:
        """What the task finds in each batch, in any order. Its reads are added to `total`."""
        if batches:
            self.progress.start(label, sum(batch.cost()[0] for batch in batches))
        for _, (found, traffic) in self.executor.run([task(batch, self.budget.band) for batch in batches]):
            total.add(traffic.bytes, traffic.requests)
            self.progress.advance(traffic.bytes)
            yield found

    def take(self, batches: list[Batch], label: str) -> tuple[dict[Key, int], Traffic]:
        sums: Counter[Key] = Counter()
        total = Traffic()
        for found in self.each(DigestTask, batches, label, total):
            sums.update(found)
        return {key: value % MODULUS for key, value in sums.items()}, total

    def survey(self, stored: Mapping[str, Stored], names: Iterable[str], replicas: list[Replica], label: str) -> Survey:
        """The digests of these tensors as stored, and whether these replicas agree."""
        wanted = dict.fromkeys(names, 0)
        sums, traffic = self.take(probes.parts(wanted, replicas, stored, self.budget), label)
        for key, value in sums.items():
            if key.replica is None and key.tensor in wanted:
                wanted[key.tensor] = (wanted[key.tensor] + value) % MODULUS
        pairs = ((replica, Key(*replica.part.piece[:2]), number) for number, replica in enumerate(replicas))
        unequal = [replica for replica, key, number in pairs if sums.get(key, 0) != sums[key._replace(replica=number)]]
        return Survey(wanted, unequal, traffic)


def in_store(checkpoint: Checkpoint, store: int) -> dict[str, Stored]:
    """The checkpoint's tensors, for a job that has its folder at this position."""
    return {name: tensor._replace(store=store) for name, tensor in checkpoint.tensors.items()}


def describe_replica(replica: Replica, checkpoint: Checkpoint) -> str:
    name, box = replica.part.piece[:2]
    if not replica.first_key:
        return f"The dummy heads in {replica.key!r} of {checkpoint.store.name(replica.part.blob.path)} are not zero"
    first = next(part for part in checkpoint.tensors[name].parts if part.piece.box == box)
    return (
        f"{replica.key!r} in {checkpoint.store.name(replica.part.blob.path)} differs from "
        f"{replica.first_key!r} in {first.blob.path}, which should hold the same values"
    )
