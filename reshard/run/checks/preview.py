"""A target as it will be once it is published, so that it can be checked before any loader can see it."""

import copy
import posixpath
from collections.abc import Collection, Mapping

from reshard.checkpoint.side_files import MANIFEST
from reshard.sources.unpublished import JOURNAL, STAGING
from reshard.storage import FileInfo, Reader


class Preview(Reader):
    def __init__(
        self, target: Reader, pending: Mapping[str, bytes], staged: Collection[str] = (), replaced: Collection[str] = ()
    ) -> None:
        """`pending` files are not written yet, `staged` ones wait under STAGING, and `replaced` ones will go."""
        self._target = target
        self._pending = pending
        self._prefix = ""
        self._staged = frozenset(staged)
        self._hidden = {*replaced, MANIFEST}
        self.url = target.url
        self.side = target.side
        self.remote = target.remote
        self._retry = target._retry

    def stored(self) -> "Preview":
        """Without the pending files, which movers do not read and which can be large."""
        lighter = copy.copy(self)
        lighter._pending = {}
        return lighter

    def child(self, folder: str) -> Reader:
        folder = posixpath.normpath(self._prefix + folder)
        if folder.split("/")[0] == "..":
            return self._target.child(folder)
        child = copy.copy(self)
        child._prefix = "" if folder == "." else f"{folder}/"
        child.url = f"{self._target.url}/{child._prefix}".rstrip("/")
        return child

    def files(self) -> dict[str, FileInfo]:
        stored = self._target.files()
        paths = {path.removeprefix(STAGING) for path in stored}
        listed = {path: stored[place] for path in sorted(paths) if (place := self._place(path)) and place in stored}
        listed |= {path: FileInfo(len(data), "staged") for path, data in self._pending.items()}
        return {path.removeprefix(self._prefix): info for path, info in listed.items() if path.startswith(self._prefix)}

    def get(self, path: str) -> bytes | None:
        path = self._prefix + path
        if path in self._pending:
            return self._pending[path]
        return self._target.get(place) if (place := self._place(path)) else None

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        whole = self._prefix + path
        if whole not in self._pending:
            self._target.read_into(STAGING * (whole in self._staged) + whole, offset, buffer, version or None)
            return
        data = memoryview(self._pending[whole])[offset : offset + buffer.nbytes]
        if len(data) < buffer.nbytes:
            raise self.cut_short(path, offset + len(data))
        buffer.cast("B")[:] = data

    def version(self, path: str) -> str | None:
        return self._target.version(STAGING * (self._prefix + path in self._staged) + self._prefix + path)

    def _place(self, path: str) -> str | None:
        if path in self._staged and path != MANIFEST:
            return STAGING + path
        return None if path in self._hidden or path.startswith(JOURNAL) else path
