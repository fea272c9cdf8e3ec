"""Read what a checkpoint holds through its own headers, and add up a measure of it, such as a digest."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar, cast

from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensors import Replica
from reshard.digest import MODULUS, Tally, digest, tally
from reshard.dtypes import PATTERNS, Pattern
from reshard.gc import gc_seldom
from reshard.ops.base import Copy, Fetch
from reshard.pieces import Box
from reshard.planner import measures, scans
from reshard.planner.budget import Budget
from reshard.planner.reads import Batch, Want
from reshard.planner.recipes import Recipe
from reshard.planner.scans import PartKey
from reshard.progress import Progress
from reshard.run.executor import Executor
from reshard.run.mover.stream import Traffic, added, stream
from reshard.run.mover.worker import Worker

T = TypeVar("T")
Measure = Callable[[Want, Box, Fetch], T]  # of one band. The results can be added


@dataclass(frozen=True)
class ScanTask:
    batch: Batch
    band: int
    measure: Measure[Any]

    def run(self, worker: Worker) -> tuple[dict[Any, Any], Traffic]:
        traffic = Traffic()
        with worker.for_reads.borrowed() as room:
            bands = stream(self.batch, worker, room, self.band, traffic)
            return added((want.purpose, self.measure(want, box, fetch)) for want, box, fetch in bands), traffic


class Survey(NamedTuple):
    digests: dict[str, int]
    unequal: list[Replica]  # the copies that differ from their first
    tallies: Mapping[str, Tally] = {}  # where the values were looked at too


@dataclass(frozen=True)
class TallyOf:
    """The measure of stored tensors that also looks at their values."""

    patterns: Mapping[str, Pattern]  # where a tensor's is not its type's

    @classmethod
    def within(cls, batches: list[Batch], patterns: Mapping[str, Pattern]) -> Self:
        """One that carries only the patterns of these batches' tensors, since it may travel to another node."""
        if not patterns:
            return cls({})
        names = [cast(Copy, move.want.op).ref.tensor for batch in batches for move in batch.moves]
        return cls({name: patterns[name] for name in names if name in patterns})

    def __call__(self, want: Want, box: Box, fetch: Fetch) -> Tally:
        op = cast(Copy, want.op)
        return tally(fetch(op.ref, box), box, self.patterns.get(op.ref.tensor) or PATTERNS[op.dtype])


@dataclass(frozen=True)
class Scanner:
    executor: Executor
    budget: Budget
    progress: Progress
    traffic: Traffic = field(default_factory=Traffic)  # all that it has read

    def fresh(self) -> Self:
        """A scanner that counts its reads from zero."""
        return replace(self, traffic=Traffic())

    def scan(self, measure: Measure[T], batches: list[Batch], label: str, band: int = 0) -> dict[Any, T]:
        """The sum of the measure for each purpose."""
        return self._run([ScanTask(batch, band or self.budget.band, measure) for batch in batches], label)

    def tallies(self, batches: list[Batch], patterns: Mapping[str, Pattern], label: str) -> dict[Any, Tally]:
        """The tally for each purpose, of batches that only copy."""
        tasks = [ScanTask(batch, self.budget.band, TallyOf.within([batch], patterns)) for batch in batches]
        return self._run(tasks, label)

    @gc_seldom()
    def _run(self, tasks: list[ScanTask], label: str) -> dict[Any, Any]:
        if tasks:
            self.progress.start(label, sum(task.batch.cost().bytes for task in tasks))
        sums: dict[Any, Any] = {}
        for _, (share, traffic) in self.executor.run(tasks):
            added(share.items(), sums)
            self.traffic.add(traffic.bytes, traffic.requests)
            self.progress.advance(traffic.bytes)
        return sums

    def digests(self, recipes: Mapping[str, Recipe], source: Checkpoint, label: str) -> dict[str, int]:
        """The digests of what these recipes make."""
        recipes = self.ready(recipes, source)
        sums = self.scan(digest_of, scans.whole(recipes, self.budget, source), label)
        return {name: value % MODULUS for name, value in sums.items()}

    def ready(self, recipes: Mapping[str, Recipe], source: Checkpoint) -> Mapping[str, Recipe]:
        """The recipes, with what they must know of whole tensors."""
        measured = self.measure(measures.wanted(recipes.values()), source)
        return {name: Recipe(measures.given(op, measured), shape) for name, (op, shape) in recipes.items()}

    def measure(self, wanted: Mapping[str, Recipe], source: Checkpoint) -> measures.Measured:
        batches = scans.whole(self.ready(wanted, source), self.budget, source) if wanted else []
        return self.scan(measures.share, batches, "Measuring first")

    def survey(self, source: Checkpoint, names: Iterable[str], replicas: list[Replica], label: str) -> Survey:
        """The digests of these tensors as stored, and whether these replicas agree."""
        wanted = dict.fromkeys(names, 0)
        sums = self.scan(digest_of, scans.parts(source, wanted, replicas, self.budget), label)
        return surveyed(sums, wanted, replicas)

    def examine(self, source: Checkpoint, names: list[str], replicas: list[Replica], label: str) -> Survey:
        """A survey that also looks at the values."""
        batches = scans.parts(source, names, replicas, self.budget)
        return examined(self.tallies(batches, sound.patterns(source), label), names, replicas)


def examined(parts: Mapping[PartKey, Tally], names: Collection[str], replicas: list[Replica]) -> Survey:
    """A survey from the tallies of each part."""
    whole = added([(tensor, part) for (tensor, _, replica), part in parts.items() if replica is None])
    tallies = {name: whole[name] for name in names if name in whole}
    digests = dict.fromkeys(names, 0) | {name: part.digest for name, part in tallies.items()}
    return Survey(digests, _unequal(replicas, lambda key: parts[key].digest, parts), tallies)


def surveyed(sums: Mapping[PartKey, int], names: Iterable[str], replicas: list[Replica]) -> Survey:
    """A survey from the digests of each part."""
    digests = dict.fromkeys(names, 0)
    for key, value in sums.items():
        if key.replica is None and key.tensor in digests:
            digests[key.tensor] = (digests[key.tensor] + value) % MODULUS
    return Survey(digests, _unequal(replicas, sums.__getitem__, sums))


def _unequal(replicas: list[Replica], digest_at: Callable[[PartKey], int], read: Container[PartKey]) -> list[Replica]:
    """The replicas that differ from their first copy."""
    unequal = []
    for number, replica in enumerate(replicas):
        first = PartKey.of(replica.part)
        expected = digest_at(first) if first in read else 0  # padding has no first copy, and must be zero
        if (expected - digest_at(PartKey.of(replica.part, number))) % MODULUS:
            unequal.append(replica)
    return unequal


def digest_of(want: Want, box: Box, fetch: Fetch) -> int:
    return digest(want.op.apply(box, fetch), box)


def describe_replica(replica: Replica, checkpoint: Checkpoint) -> str:
    name = replica.part.piece.tensor
    box = replica.part.piece.box
    store = checkpoint.stores()[scans.store_of(replica, checkpoint)]
    if not replica.first_key:
        return f"The dummy heads in {replica.key!r} of {store.name(replica.part.blob.path)} are not zero"
    first = next(part for part in checkpoint.stored[name].parts if part.piece.box == box)
    return (
        f"{replica.key!r} in {store.name(replica.part.blob.path)} differs from "
        f"{replica.first_key!r} in {first.blob.path}, which should hold the same values"
    )
