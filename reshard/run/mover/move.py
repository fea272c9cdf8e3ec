"""Run one unit: read its source rows, assemble its outputs, and write them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from zlib_ng import zlib_ng

from reshard import kernels
from reshard.checkpoint.checkpoint import TARGET
from reshard.digest import digest, summed
from reshard.dtypes import Values
from reshard.ops.base import Copy, Distance, Fetch, Made, Op
from reshard.pieces import PADDING, Box, Piece, new
from reshard.planner.budget import CONNECTIONS, Budget
from reshard.planner.outlines import Fragment, Place
from reshard.planner.units import Fill, Output, Unit
from reshard.run.mover.buffers import Buffer
from reshard.run.mover.stream import Traffic, added, stream
from reshard.run.mover.worker import Worker
from reshard.storage.parallel import overlapped


class CrcRun(NamedTuple):
    """Bytes of a fragment whose CRC is known."""

    at: int
    size: int
    crc: int


CrcRuns = Mapping[Fragment, list[CrcRun]]
Spares = dict[tuple[Op, Box], Values]  # scales that were worked out with their codes, and come just after them


class PartTag(NamedTuple):
    """What a store has answered to the write of one part."""

    path: str
    part: int
    tag: str


class Receipt(NamedTuple):
    """What one unit or several have written."""

    tags: list[PartTag]
    crcs: list[tuple[int, int, int, int]]  # a fragment, then its CRC
    digests: dict[str, int]  # this unit's share of each target tensor's digest
    source_digests: dict[str, int]  # and of the stored tensors whose values were changed
    read_bytes: int
    write_bytes: int
    requests: int
    losses: Mapping[str, Distance] = {}  # of the tensors that it quantised
    kernels: frozenset[str] = frozenset([kernels.NAME])

    @classmethod
    def total(cls, receipts: Collection["Receipt"]) -> "Receipt":
        return cls(
            tags=list(chain.from_iterable(receipt.tags for receipt in receipts)),
            crcs=list(chain.from_iterable(receipt.crcs for receipt in receipts)),
            digests=summed(receipt.digests for receipt in receipts),
            source_digests=summed(receipt.source_digests for receipt in receipts),
            read_bytes=sum(receipt.read_bytes for receipt in receipts),
            write_bytes=sum(receipt.write_bytes for receipt in receipts),
            requests=sum(receipt.requests for receipt in receipts),
            losses=added(chain.from_iterable(receipt.losses.items() for receipt in receipts)),
            kernels=frozenset().union(*(receipt.kernels for receipt in receipts)),
        )


def places_of(unit: Unit) -> list[Place]:
    return list(chain.from_iterable(output.places for output in unit.outputs))


def foreign_fragments_of(unit: Unit) -> list[Fragment]:
    """The fragments whose CRCs the unit writes, and that other units make."""
    return list(chain.from_iterable(output.foreign_fragments for output in unit.outputs))


@dataclass(frozen=True)
class MoveTask:
    unit: Unit
    budget: Budget
    uploads: Mapping[str, str]  # the ids for the files that it writes parts of
    crcs: Mapping[Fragment, int]  # for a closing unit, those that other units worked out
    take_digests: bool

    def run(self, worker: Worker) -> Receipt:
        with worker.for_outputs.borrowed() as room:
            return self._move(room.cut(map(_offset_and_size, self.unit.outputs)), worker)

    def _move(self, buffers: list[Values], worker: Worker) -> Receipt:
        outputs = self.unit.outputs
        traffic = Traffic()
        runs = [defaultdict[Fragment, list[CrcRun]](list) for _ in outputs]
        with worker.for_reads.borrowed() as room:
            digests, source_digests, losses = self._gather(buffers, worker, room, traffic, runs)
        crcs = []
        for output, buffer, known_runs in zip(outputs, buffers, runs, strict=True):
            crcs += self._frame(output, buffer, known_runs)
        tags = self._write(buffers, worker)
        requests = traffic.requests + sum(len(output.places) for output in outputs)
        return Receipt(tags, crcs, digests, source_digests, traffic.bytes, self.unit.write_bytes, requests, losses)

    def _gather(
        self, buffers: list[Values], worker: Worker, room: Buffer, traffic: Traffic, runs: Sequence[CrcRuns]
    ) -> tuple[dict[str, int], dict[str, int], dict[str, Distance]]:
        """Fill the buffers. Each band is checksummed and digested as soon as it is made, while it is in the cache."""
        after = defaultdict[str, int](int)
        before: Counter[str] = Counter()
        losses: list[tuple[str, Distance]] = []
        for batch in self.unit.batches(self.budget):
            spares: Spares = {}
            for want, box, fetch in stream(batch, worker, room, self.budget.band, traffic):
                op, _, (number, fill, piece) = want
                part = piece.part(box)
                place = _view(buffers[number], fill, part)
                bits, loss, _ = make_into(op, box, fetch, place, spares)
                if loss:
                    losses.append((piece.tensor, loss))
                if self.unit.outputs[number].checksummed and place.flags.c_contiguous:
                    at = part.offset * place.itemsize - fill.fragment.start
                    runs[number][fill.fragment].append(new(CrcRun, (at, place.nbytes, zlib_ng.crc32(place))))
                # Taken by logical position, so that a misplaced copy shows when the target is read back.
                if self.take_digests and fill.counted:
                    after[piece.tensor] += digest(bits, box)
                    if type(op) is not Copy:
                        before.update(_origin_digest(op, box, fetch))
        return summed([after]), summed([before]), added(losses)

    def _frame(self, output: Output, buffer: Values, runs: CrcRuns) -> list[tuple[int, int, int, int]]:
        """Add padding, headers and checksums. Returns the CRCs that a closing unit will need."""
        data = buffer.data
        for at, literal in output.literals:
            data[at : at + len(literal)] = literal
        made_here = {}
        for fill in output.fills:
            for piece in fill.pieces:
                if piece.tensor == PADDING:
                    _view(buffer, fill, piece)[...] = 0
            if output.checksummed:
                fragment = fill.fragment
                end = fill.at + fragment.stop - fragment.start
                made_here[fragment] = _crc(data[fill.at : end], runs[fragment])
        for at, fragments in output.crcs:
            crc = 0
            for fragment in fragments:
                following = made_here[fragment] if fragment in made_here else self.crcs[fragment]
                crc = zlib_ng.crc32_combine(crc, following, fragment.stop - fragment.start)
            data[at : at + 4] = crc.to_bytes(4, "little")
        if output.crcs:
            return []
        return [(*fragment, crc) for fragment, crc in made_here.items()]

    def _write(self, buffers: list[Values], worker: Worker) -> list[PartTag]:
        store = worker.writer(TARGET)

        def write(job: tuple[Place, Values]) -> PartTag | None:
            (path, offset, part), buffer = job
            if not part:
                store.put(path, buffer.data)
                return None
            return PartTag(path, part, store.write_part(path, self.uploads[path], part, offset, buffer.data))

        jobs = []
        for output, buffer in zip(self.unit.outputs, buffers, strict=True):
            jobs += [(place, buffer) for place in output.places]
        at_once = CONNECTIONS if store.remote else 1
        if store.copies_bodies:  # the budget has room for one unit's worth of such copies
            spare = self.budget.lane - self.budget.reads - self.unit.size
            room = min(spare, max(self.unit.size, self.budget.outputs))
            at_once = min(at_once, room // max(map(len, buffers)))
        return [tag for tag in overlapped(write, jobs, at_once) if tag]


def make_into(op: Op, box: Box, fetch: Fetch, place: Values, spares: Spares) -> Made:
    """Make one band in its place. The bands of a batch share their `spares`."""
    if spares and (op, box) in spares:
        known = spares.pop((op, box))
        kernels.copy(place, known)
        return Made(known)
    made = op.apply_into(box, fetch, place)
    if made.also:
        other_op, other_box, other_bits = made.also
        spares[other_op, other_box] = other_bits
    return made


def _offset_and_size(output: Output) -> tuple[int, int]:
    offset = output.places[0].offset if output.places else 0
    return offset, output.size


def _crc(data: memoryview, runs: list[CrcRun]) -> int:
    """The CRC of these bytes, of which only those outside the runs are read again."""
    if len(runs) == 1 and runs[0].size == len(data):
        return runs[0].crc
    crc = 0
    done = 0
    for run in sorted(runs):
        crc = zlib_ng.crc32(data[done : run.at], crc)
        crc = zlib_ng.crc32_combine(crc, run.crc, run.size)
        done = run.at + run.size
    return zlib_ng.crc32(data[done:], crc)


def _view(buffer: Values, fill: Fill, piece: Piece) -> Values:
    """Where in an output's buffer this piece goes."""
    return piece.view_of_bytes(buffer, fill.at - fill.fragment.start, fill.dtype)


def _origin_digest(op: Op, box: Box, fetch: Fetch) -> dict[str, int]:
    """The digest of the stored elements that this box alone is made from."""
    origin = op.origin(box)
    if origin is None:
        return {}
    ref, stored_box = origin
    if not stored_box.size:
        return {}
    return {ref.tensor: digest(fetch(ref, stored_box), stored_box)}
