"""Fetch a bucket's bytes before they are needed: in joined ranges, on many connections, and within a fixed budget."""

import bisect
import collections
import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from reshard.containers.blob import Blob
from reshard.containers.torchzip import ITEM_HEAD
from reshard.dtypes import SIZE
from reshard.forward.group import AHEAD_BYTES, CONNECTIONS, REQUEST_BYTES
from reshard.storage import FileInfo, Reader

LARGEST_GAP = 1024  # of unwanted bytes, such as a zip's headers, that a request takes in to join two ranges


class Extent(NamedTuple):
    """A range of a file's bytes."""

    path: str
    start: int
    stop: int
    version: str | None


Extents = tuple[Extent, ...]  # what one load of weights reads


def extents_of(blob: Blob, start: int = 0, stop: int | None = None) -> list[Extent]:
    """The bytes that reading these elements of an array will touch, as far as that is known beforehand."""
    count = math.prod(blob.shape)
    stop = count if stop is None else stop
    size = SIZE[blob.dtype]
    if stop - start == count:
        spans = [(0, blob.length)]
    elif blob.item:  # the elements follow a header whose length is not known yet, and a directory follows them
        spans = [(0, ITEM_HEAD), (start * size, stop * size + ITEM_HEAD), (blob.length - ITEM_HEAD, blob.length)]
    elif blob.strides is None:
        spans = [(start * size, stop * size)]
    else:
        spans = []
    return [
        Extent(blob.path, blob.offset + max(first, 0), blob.offset + min(last, blob.length), blob.version)
        for first, last in spans
    ]


class _RangeInFlight(NamedTuple):
    extent: Extent
    data: Future[memoryview]


class _Fetch:
    """The requests for one load, in the order of their files and offsets."""

    def __init__(self, extents: Extents, store: Reader, threads: ThreadPoolExecutor) -> None:
        self.extents = extents
        self._requests = [_RangeInFlight(piece, threads.submit(_read, store, piece)) for piece in _pieces(extents)]
        self.nbytes = sum(request.extent.stop - request.extent.start for request in self._requests)

    def copy(self, path: str, offset: int, buffer: memoryview) -> int:
        """Fill as much of the buffer's start as the requests hold without a break. Returns how many bytes."""
        done = 0
        index = bisect.bisect_right(self._requests, (path, offset), key=lambda request: request.extent[:2]) - 1
        while done < len(buffer) and 0 <= index < len(self._requests):
            extent, data = self._requests[index]
            if extent.path != path or not extent.start <= offset + done < extent.stop:
                break
            first = offset + done - extent.start
            part = data.result()[first : first + len(buffer) - done]
            buffer[done : done + len(part)] = part
            done += len(part)
            index += 1
        return done


class ReadAhead(Reader):
    """A store that serves the current load from memory. Any other read goes to the store itself, as do a disk's."""

    def __init__(self, store: Reader) -> None:
        self._store = store
        self.url = store.url
        self.remote = store.remote
        self._threads = ThreadPoolExecutor(CONNECTIONS)
        self._planned: Iterator[Extents] = iter(())
        self._coming: collections.deque[_Fetch] = collections.deque()
        self._current: _Fetch | None = None

    def plan(self, loads: Iterable[Extents]) -> None:
        """Start to fetch these loads, which will be asked for in this order."""
        if self.remote:
            self._planned = iter(loads)
            self._top_up()

    @contextlib.contextmanager
    def serving(self, extents: Extents) -> Iterator[None]:
        """Within the block, reads of this load come from memory. One that was not planned is fetched now."""
        if self.remote:
            self._current = self._take(extents) or _Fetch(extents, self._store, self._threads)
            self._top_up()
        try:
            yield
        finally:
            self._current = None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        done = self._current.copy(path, offset, buffer) if self._current else 0
        if done < len(buffer):
            self._store.read_into(path, offset + done, buffer[done:], version)

    def child(self, folder: str) -> Reader:
        return self._store.child(folder)

    def files(self) -> dict[str, FileInfo]:
        return self._files

    def get(self, path: str) -> bytes | None:
        return self._store.get(path)

    @functools.cached_property
    def _files(self) -> dict[str, FileInfo]:
        return self._store.files()

    def _take(self, extents: Extents) -> _Fetch | None:
        """The planned fetch of this load. Those before it were passed over, and are dropped."""
        if not any(fetch.extents == extents for fetch in self._coming):
            return None
        while self._coming[0].extents != extents:
            self._coming.popleft()
        return self._coming.popleft()

    def _top_up(self) -> None:
        held = sum(fetch.nbytes for fetch in self._coming)
        while held < AHEAD_BYTES:
            extents = next(self._planned, None)
            if extents is None:
                return
            self._coming.append(_Fetch(extents, self._store, self._threads))
            held += self._coming[-1].nbytes


def _pieces(extents: Extents) -> Iterator[Extent]:
    """One range for each request: neighbours are joined, and what is then long is cut into equal parts."""
    joined: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: extent[:2]):
        if joined and joined[-1].path == extent.path and extent.start <= joined[-1].stop + LARGEST_GAP:
            joined[-1] = joined[-1]._replace(stop=max(joined[-1].stop, extent.stop))
        elif extent.start < extent.stop:
            joined.append(extent)
    for extent in joined:
        length = extent.stop - extent.start
        step = math.ceil(length / math.ceil(length / REQUEST_BYTES))
        for start in range(extent.start, extent.stop, step):
            yield extent._replace(start=start, stop=min(start + step, extent.stop))


def _read(store: Reader, extent: Extent) -> memoryview:
    data = np.empty(extent.stop - extent.start, np.uint8).data
    store.read_into(extent.path, extent.start, data, extent.version)
    return data
