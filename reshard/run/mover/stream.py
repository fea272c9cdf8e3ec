"""Fetch a batch's ranges into a reused buffer, and hand each move its inputs as matrices."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from reshard.containers.blob import Blob
from reshard.containers.elements import read_elements
from reshard.containers.items import ItemLocator
from reshard.dtypes import Values
from reshard.kernels import NAME, NUMPY, copy
from reshard.ops.base import Copy, Fetch, Ref
from reshard.pieces import Box
from reshard.planner import reads
from reshard.planner.budget import CONNECTIONS
from reshard.planner.reads import Batch, Input, Range, Want
from reshard.run.mover.buffers import Buffer
from reshard.run.mover.worker import Worker
from reshard.storage.parallel import overlapped

LEAN = 1 if NAME == NUMPY else 4  # with native kernels, Python's work for a band would take as long as the band


@dataclass
class Traffic:
    bytes: int = 0
    requests: int = 0

    def add(self, size: int, requests: int = 1) -> None:
        self.bytes += size
        self.requests += requests


def stream(
    batch: Batch, worker: Worker, room: Buffer, band: int, traffic: Traffic
) -> Iterator[tuple[Want, Box, Fetch]]:
    """Each band of each move, with the means to fetch what it needs. Valid until the next is taken."""
    fetched = _FetchedRanges(batch, worker, room, traffic)
    for want, inputs in batch.moves:
        op, whole, _ = want
        if type(op) is Copy and whole.size <= band:  # one band of one input, as most of a small expert's are
            yield want, whole, _fetcher_of_one(whole, fetched.matrix(inputs[0]))
            continue
        fetch = _fetcher([((item.source, item.piece.tensor), item.piece.box, fetched.matrix(item)) for item in inputs])
        input_width = next((needed.shape[1] for _, needed in op.needs(whole)), 1)
        elements = band * LEAN if op.lean else band
        rows = elements // max(input_width, whole.shape[1])
        for box in reads.bands(op, whole, rows):
            yield want, box, fetch


def _fetcher_of_one(extent: Box, bits: Values) -> Fetch:
    """Gives any box of a move's only input."""
    return lambda ref, box: bits if box is extent else bits[box.within(extent)]


def _fetcher(matrices: list[tuple[tuple[str, str], Box, Values]]) -> Fetch:
    """Gives any box of a stored tensor, from these boxes of it. It is copied only if it spans several."""

    def fetch(ref: Ref, box: Box) -> Values:
        parts = []
        for name, extent, bits in matrices:
            part = extent.overlap(box) if name == ref else None
            if part:
                parts.append((part, bits[part.within(extent)]))
        _, first_bits = parts[0]
        if len(parts) == 1:
            return first_bits
        joined = np.empty(box.shape, first_bits.dtype)
        for part, bits in parts:
            copy(joined[part.within(box)], bits)
        return joined

    return fetch


class _FetchedRanges:
    """The bytes that a batch reads, which are fetched as this is made."""

    def __init__(self, batch: Batch, worker: Worker, room: Buffer, traffic: Traffic) -> None:
        self._stores = worker.stores
        self._traffic = traffic
        self._reads = batch.reads
        self._starts = [(read.source, read.path, read.start) for read in batch.reads]
        self._locators = {name: ItemLocator(store) for name, store in worker.stores.items()}
        self._buffers = room.cut((read.start, read.size) for read in batch.reads)
        requests = []
        for read, buffer in zip(batch.reads, self._buffers, strict=True):
            requests += [(part, buffer[part.start - read.start : part.stop - read.start]) for part in read.requests()]
        traffic.add(sum(map(len, self._buffers)), len(requests))
        remote = any(self._stores[read.source].remote for read in batch.reads)
        overlapped(self._fetch, requests, CONNECTIONS if remote else 1)

    def _fetch(self, request: tuple[Range, Values]) -> None:
        read, buffer = request
        self._stores[read.source].read_into(read.path, read.start, buffer.data, read.version)

    def _find(self, wanted: Range) -> tuple[Values, int]:
        """The buffer that holds a range, and the offset in the file at which that buffer starts."""
        number = bisect.bisect_right(self._starts, wanted[:3]) - 1
        source, path, start, stop, _ = self._reads[number]
        same_file = source == wanted.source and path == wanted.path
        assert same_file and wanted.stop <= stop, "a batch must hold what its moves need"
        return self._buffers[number], start

    def matrix(self, item: Input) -> Values:
        """The elements of one input's piece."""
        source, blob, piece, span, irregular = item
        if blob.item and not irregular:
            source, blob, piece, span, irregular = reads.input_of(source, self._locate(item), piece)
        if irregular:
            flat = read_elements(self._stores[source], blob, piece.offset, piece.end)
            self._traffic.add(flat.nbytes)
            return piece.view(flat, piece.offset)
        buffer, start = self._find(span)
        return piece.view_of_bytes(buffer, blob.offset - start, blob.dtype)

    def _locate(self, item: Input) -> Blob:
        """An item's blob, with its header read."""
        head = reads.head(item)
        buffer, start = self._find(head)
        return self._locators[item.source].locate(item.blob, buffer.data[head.start - start : head.stop - start])


def added(shares: Iterable[tuple[Any, Any]], sums: dict[Any, Any] | None = None) -> dict[Any, Any]:
    """The sum of the shares of each key, added to `sums`."""
    sums = {} if sums is None else sums
    for key, value in shares:
        sums[key] = sums[key] + value if key in sums else value
    return sums
