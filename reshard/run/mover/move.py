"""Run one unit: read its source rows, assemble its outputs, and write them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zlib_ng import zlib_ng

from reshard import kernels
from reshard.checkpoint.checkpoint import TARGET
from reshard.digest import digest, summed
from reshard.dtypes import BITS, SIZE, Values
from reshard.ops.base import Copy, Distance, Fetch, Made, Op
from reshard.pieces import PADDING, Box, Piece
from reshard.planner.budget import Budget
from reshard.planner.outlines import Fragment, Place
from reshard.planner.units import Fill, Output, Unit
from reshard.run.mover.stream import CONNECTIONS, Traffic, added, stream
from reshard.run.mover.worker import Worker
from reshard.storage.parallel import overlapped


class Run(NamedTuple):
    """Bytes of a fragment whose CRC is known."""

    at: int
    size: int
    crc: int


Runs = Mapping[Fragment, list[Run]]


class Receipt(NamedTuple):
    tags: list[tuple[str, int, str]]  # path, part number and tag of each part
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
        tags, crcs, after, before, read, written, requests, losses, used = zip(*receipts, strict=True)
        joined = ([*itertools.chain(*tags)], [*itertools.chain(*crcs)], summed(after), summed(before))
        return cls(
            *joined,
            sum(read),
            sum(written),
            sum(requests),
            added(itertools.chain(*(one.items() for one in losses))),
            frozenset().union(*used),
        )


@dataclass(frozen=True)
class MoveTask:
    unit: Unit
    budget: Budget
    uploads: Mapping[str, str]  # the ids for the files that it writes parts of
    crcs: Mapping[Fragment, int]  # for a closing unit, those that other units worked out
    take_digests: bool

    def run(self, worker: Worker) -> Receipt:
        outputs = self.unit.outputs
        buffers = worker.buffers("outputs", ((o.places[0].offset if o.places else 0, o.size) for o in outputs))
        traffic = Traffic()
        runs = [defaultdict[Fragment, list[Run]](list) for _ in outputs]
        digests, source_digests, losses = self._gather(buffers, worker, traffic, runs)
        crcs = [crc for each in zip(outputs, buffers, runs, strict=True) for crc in self._frame(*each)]
        tags = self._write(buffers, worker)
        requests = traffic.requests + sum(len(output.places) for output in outputs)
        return Receipt(tags, crcs, digests, source_digests, traffic.bytes, self.unit.write_bytes, requests, losses)

    def _gather(
        self, buffers: list[Values], worker: Worker, traffic: Traffic, runs: Sequence[Runs]
    ) -> tuple[dict[str, int], dict[str, int], dict[str, Distance]]:
        """Each band is checksummed and digested as soon as it is made, while it is in the cache."""
        after: Counter[str] = Counter()
        before: Counter[str] = Counter()
        losses: list[tuple[str, Distance]] = []
        for batch in self.unit.batches(self.budget):
            spare: dict[tuple[Op, Box], Values] = {}  # scales, which come just after their codes
            for want, box, fetch in stream(batch, worker, self.budget.band, traffic):
                number, fill, piece = want.purpose
                place = _view(buffers[number], fill, part := piece.part(box))
                if spare and (known := spare.pop((want.op, box), None)) is not None:
                    kernels.copy(place, known)
                    bits, loss, also = Made(known)
                else:
                    bits, loss, also = want.op.apply_into(box, fetch, place)
                if also:
                    spare[also[:2]] = also[2]
                if loss:
                    losses.append((piece.tensor, loss))
                if self.unit.outputs[number].checksummed and place.flags.c_contiguous:
                    at = part.offset * place.itemsize - fill.fragment.start
                    runs[number][fill.fragment].append(Run(at, place.nbytes, zlib_ng.crc32(place.data)))
                # Taken by logical position, so that a misplaced copy shows when the target is read back.
                if self.take_digests and fill.counted:
                    after[piece.tensor] += digest(bits, box)
                    before.update(_origin_digest(want.op, box, fetch))
        return summed([after]), summed([before]), added(losses)

    def _frame(self, output: Output, buffer: Values, runs: Runs) -> list[tuple[int, int, int, int]]:
        """Add padding, headers and checksums. Returns the CRCs that a closing unit will need."""
        data = buffer.data
        for at, literal in output.literals:
            data[at : at + len(literal)] = literal
        own = {}
        for fill in output.fills:
            for piece in fill.pieces:
                if piece.tensor == PADDING:
                    _view(buffer, fill, piece)[...] = 0
            if output.checksummed:
                own[fill.fragment] = _crc(
                    data[fill.at :][: fill.fragment.stop - fill.fragment.start], runs[fill.fragment]
                )
        for at, fragments in output.crcs:
            crc = 0
            for part in fragments:
                crc = zlib_ng.crc32_combine(crc, own[part] if part in own else self.crcs[part], part.stop - part.start)
            data[at : at + 4] = crc.to_bytes(4, "little")
        return [] if output.crcs else [(*fragment, crc) for fragment, crc in own.items()]

    def _write(self, buffers: list[Values], worker: Worker) -> list[tuple[str, int, str]]:
        store = worker.writer(TARGET)

        def write(job: tuple[Place, Values]) -> tuple[str, int, str]:
            (path, offset, part), buffer = job
            if part:
                return path, part, store.write_part(path, self.uploads[path], part, offset, buffer.data)
            store.put(path, buffer.data)
            return path, 0, ""

        jobs = [
            (place, buffer)
            for output, buffer in zip(self.unit.outputs, buffers, strict=True)
            for place in output.places
        ]
        # A client may copy each body in flight, and the budget has room for one unit's worth of such copies.
        room = self.budget.lane - self.budget.reads - self.unit.size
        at_once = min(CONNECTIONS, room // max(map(len, buffers))) if store.remote else 1
        return [tag for tag in overlapped(write, jobs, at_once) if tag[1]]


def _crc(data: memoryview, runs: list[Run]) -> int:
    crc = done = 0
    for at, size, known in sorted(runs):
        crc = zlib_ng.crc32_combine(zlib_ng.crc32(data[done:at], crc), known, size)
        done = at + size
    return zlib_ng.crc32(data[done:], crc)


def _view(buffer: Values, fill: Fill, piece: Piece) -> Values:
    _, start, stop = fill.fragment
    return piece.view(buffer[fill.at : fill.at + stop - start].view(BITS[fill.dtype]), start // SIZE[fill.dtype])


def _origin_digest(op: Op, box: Box, fetch: Fetch) -> dict[str, int]:
    """The digest of the stored elements that this box alone is made from."""
    origin = None if isinstance(op, Copy) else op.origin(box)
    return {origin[0].tensor: digest(fetch(*origin), origin[1])} if origin and origin[1].size else {}
