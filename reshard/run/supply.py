"""Make windows of a plan's arrays in memory, as they are asked for. Nothing is claimed, journalled or written."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reshard.checkpoint.tensors import Replica
from reshard.digest import Tally, tally
from reshard.dtypes import BITS, SIZE, Pattern, Values
from reshard.errors import InputError
from reshard.ops.base import Op
from reshard.pieces import PADDING, Piece
from reshard.planner import measures, reads, scans
from reshard.planner.budget import Lanes
from reshard.planner.plan import Plan
from reshard.planner.windows import KeyedArray, Window, cut_out, shape_of
from reshard.progress import Progress
from reshard.run.checks.on_demand import Vetting
from reshard.run.checks.replicas import unequal_copy
from reshard.run.checks.scan import Scanner, ScanTask, digest_of, surveyed
from reshard.run.executor import LocalExecutor
from reshard.run.identity import weight_files
from reshard.run.mover.move import Spares, make_into
from reshard.run.mover.stream import Traffic, added, stream
from reshard.run.mover.worker import Setup, Worker

LANES = Lanes.even(4)  # with nothing to write, a worker's memory holds this many batches, and as many of results
_Pending = Future[tuple[dict[Any, Any], Traffic]]


class Cutout(NamedTuple):
    """A window of an array that a caller asks for."""

    array: KeyedArray
    window: Window


class _Cutting(NamedTuple):
    """A cutout, and the pieces that it is made from."""

    cut: Cutout
    window: Window  # what is made, which may be wider than what is asked for
    pieces: list[Piece]  # of tensors
    padding: list[Piece]

    @classmethod
    def of(cls, cut: Cutout) -> "_Cutting":
        window, pieces = cut_out(cut.array, cut.window)
        of_tensors = [piece for piece in pieces if piece.tensor != PADDING]
        padding = [piece for piece in pieces if piece.tensor == PADDING]
        return cls(cut, window, of_tensors, padding)

    @property
    def size(self) -> int:
        return math.prod(shape_of(self.window)) * SIZE[self.cut.array.dtype]

    def cropped(self, flat: Values) -> Values:
        made = flat.reshape(shape_of(self.window))
        if self.window == self.cut.window:
            return made
        index = []
        for inner, outer in zip(self.cut.window, self.window, strict=True):
            index.append(slice(inner.start - outer.start, inner.stop - outer.start))
        return made[tuple(index)].copy()


class _Destination(NamedTuple):
    """Where a piece goes in its output, and how its values spell zero and NaN."""

    flat: Values
    piece: Piece
    pattern: Pattern


@dataclass(frozen=True)
class _FillTask:
    batch: reads.Batch
    band: int

    def run(self, worker: Worker) -> tuple[dict[str, Tally], Traffic]:
        """Make each band in its place, and look at its values while they are in the cache."""
        traffic = Traffic()
        tallies = []
        spares: Spares = {}
        with worker.for_reads.borrowed() as room:
            for want, box, fetch in stream(self.batch, worker, room, self.band, traffic):
                flat, piece, pattern = want.purpose
                made = make_into(want.op, box, fetch, piece.part(box).view(flat), spares)
                tallies.append((piece.tensor, tally(made.bits, box, pattern)))
        return added(tallies), traffic


class _Lot(NamedTuple):
    """Cuts that are under way together, so that neighbours in the source share their reads."""

    outputs: deque[tuple[_Cutting, Values]]
    size: int
    files: set[tuple[str, str]]  # the source and the path of each that it reads
    fills: list[_Pending]
    replicas: dict[Replica, Replica]
    comparisons: list[_Pending]


class Supplier:
    """Runs a plan's recipes on threads of this process. Any number of threads may ask it at once."""

    def __init__(self, plan: Plan, vetting: Vetting, workers: int) -> None:
        self.traffic = Traffic()
        self._plan = plan
        self._vetting = vetting
        self._stores = plan.source.stores()
        self._sources = plan.source.sources()
        self._files = weight_files(plan.source)
        self._needs_measures = any(measures.needs_any(shared.recipe.op) for shared in plan.recipes.distinct)
        self._measured: dict[str, Any] = {}
        self._ahead = workers * LANES.readers * plan.budget.reads
        self._executor = LocalExecutor(Setup(self._stores, plan.budget.memory, LANES), workers)
        self._process: int | None = os.getpid()  # None once it is closed

    def scanner(self) -> Scanner:
        return Scanner(self._executor, self._plan.budget, Progress(), self.traffic)

    def close(self) -> None:
        """End its threads, without waiting for a slow store."""
        self._process = None
        with contextlib.ExitStack() as stopping:
            for store in self._stores.values():
                stopping.enter_context(store.stopping())
            self._executor.close()

    def place(self, array: KeyedArray) -> tuple[str, str, int] | None:
        """Where the source holds the start of an array. None if the array is made from no one place."""
        if not array.members:
            return None
        piece = array.members[0].pieces[0]
        for ref, needed in self._plan.recipes.op(piece.tensor).needs(piece.box):
            for blob, stored in self._sources[ref].near(needed):
                if box := stored.box.overlap(needed):
                    return ref.source, blob.path, blob.offset + stored.part(box).offset * SIZE[blob.dtype]
        return None

    def made(self, cuts: Iterable[Cutout]) -> Generator[Values, None, None]:
        """The bits of each cut in turn, once they have passed their checks. Later ones are fetched meanwhile."""
        lots = deque[_Lot]()
        try:
            for cuttings in self._grouped(cuts):
                size = sum(cutting.size for cutting in cuttings)
                while lots and size + sum(lot.size for lot in lots) > self._ahead:
                    yield from self._collected(lots.popleft())
                lots.append(self._started(cuttings))
            while lots:
                yield from self._collected(lots.popleft())
        except (CancelledError, RuntimeError):  # as an executor answers once another thread has closed it
            self._require_open()
            raise
        finally:
            for lot in lots:
                for future in (*lot.fills, *lot.comparisons):
                    future.cancel()

    def _require_open(self) -> None:
        if self._process is None:
            raise InputError("The model is closed. Read its tensors inside the `with` block.")
        if self._process != os.getpid():
            raise InputError("The model was opened before this process was forked, and has no threads. Open it here.")

    def _grouped(self, cuts: Iterable[Cutout]) -> Iterator[list[_Cutting]]:
        """Lots of about one batch. Codes and their scales stay together, or their source would be read twice."""
        group: list[_Cutting] = []
        size = 0
        for cut in cuts:
            cutting = _Cutting.of(cut)
            if group and size + cutting.size > self._plan.budget.reads and not self._are_siblings(group[-1], cutting):
                yield group
                group = []
                size = 0
            group.append(cutting)
            size += cutting.size
        if group:
            yield group

    def _are_siblings(self, one: _Cutting, other: _Cutting) -> bool:
        """Whether they are different tensors that are made from the same stored one."""
        if not one.pieces or not other.pieces:
            return False
        first = one.pieces[0].tensor
        second = other.pieces[0].tensor
        inputs = self._plan.recipes.inputs
        return first != second and bool(set(inputs(first)) & set(inputs(second)))

    def _started(self, cuttings: list[_Cutting]) -> _Lot:
        self._require_open()
        budget = self._plan.budget
        ops = self._ops({piece.tensor for cutting in cuttings for piece in cutting.pieces})
        outputs = deque[tuple[_Cutting, Values]]()
        wants = []
        for cutting in cuttings:
            flat = np.empty(math.prod(shape_of(cutting.window)), BITS[cutting.cut.array.dtype])
            outputs.append((cutting, flat))
            for piece in cutting.padding:
                piece.view(flat)[...] = 0
            for piece in cutting.pieces:
                op = ops[piece.tensor]
                destination = _Destination(flat, piece, self._vetting.pattern(piece.tensor, op))
                wants.append(reads.Want(op, piece.box, destination))
        batches = list(reads.schedule(wants, self._sources, budget.reads))
        fills = [self._executor.submit(_FillTask(batch, budget.band)) for batch in batches]
        replicas = self._vetting.replicas_of(wants)
        comparisons = []
        if replicas:
            for batch in scans.parts(self._plan.source, (), list(replicas), budget):
                comparisons.append(self._executor.submit(ScanTask(batch, budget.band, digest_of)))
        files = {(item.source, item.blob.path) for batch in batches for move in batch.moves for item in move.inputs}
        return _Lot(outputs, sum(cutting.size for cutting in cuttings), files, fills, replicas, comparisons)

    def _ops(self, names: Iterable[str]) -> Mapping[str, Op]:
        """The operation of each tensor. What one must know of a whole tensor is measured once, when first needed."""
        recipes = {name: self._plan.recipes[name] for name in names}
        if not self._needs_measures:
            return {name: recipe.op for name, recipe in recipes.items()}
        wanted = measures.wanted(recipes.values())
        unknown = {name: recipe for name, recipe in wanted.items() if name not in self._measured}
        self._measured.update(self.scanner().measure(unknown, self._plan.source))
        return {name: measures.given(recipe.op, self._measured) for name, recipe in recipes.items()}

    def _collected(self, lot: _Lot) -> Iterator[Values]:
        tallies = self._total(lot.fills)
        digests = self._total(lot.comparisons)
        self._require_untouched(lot.files)
        unequal = surveyed(digests, (), list(lot.replicas)).unequal
        if unequal:
            raise unequal_copy(lot.replicas[unequal[0]], self._plan.source)
        self._vetting.check_values(tallies, self.scanner())
        while lot.outputs:  # so that each is freed as soon as the caller lets go of it
            self._require_open()
            yield _Cutting.cropped(*lot.outputs.popleft())

    def _total(self, futures: list[_Pending]) -> dict[Any, Any]:
        sums: dict[Any, Any] = {}
        for future in futures:
            self._require_open()
            while not future.done():
                wait([future], timeout=0.5)  # without a timeout, Python can miss a Ctrl-C
            shares, traffic = future.result()
            added(shares.items(), sums)
            self.traffic.add(traffic.bytes, traffic.requests)
        return sums

    def _require_untouched(self, files: Iterable[tuple[str, str]]) -> None:
        """Each read is pinned to a version, but a disk's file can be written again and keep that."""
        for source, path in files:
            store = self._stores[source]
            if store.is_touched(path, self._files[source][path]):
                raise store.changed(path)
