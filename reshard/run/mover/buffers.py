"""Memory that tasks take turns to use. The first touch of memory costs more than a copy, so it is kept."""

import contextlib
import queue
from collections.abc import Iterable, Iterator

from reshard.dtypes import Values
from reshard.storage import direct


class Buffer:
    """It grows to the most that it has been asked for."""

    def __init__(self) -> None:
        self._memory = direct.page_aligned(0)

    def cut(self, runs: Iterable[tuple[int, int]]) -> list[Values]:
        """Room for runs of files, each given by its offset and size, and aligned as it is in its file.

        The next call reuses it.
        """
        places = []
        size = 0
        for offset, length in runs:
            size += (offset - size) % direct.alignment(length)
            places.append(slice(size, size + length))
            size += length
        if len(self._memory) < size:
            self._memory = direct.page_aligned(size + size // 8)
        return [self._memory[place] for place in places]


class BufferPool:
    def __init__(self, count: int) -> None:
        self._idle = queue.LifoQueue[Buffer]()  # so that those that are not needed stay empty
        for _ in range(count):
            self._idle.put(Buffer())

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Buffer]:
        """A buffer, once one is idle."""
        buffer = self._idle.get()
        try:
            yield buffer
        finally:
            self._idle.put(buffer)
