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
        """The preview without the pending files, which movers do not read and which can be large."""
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
        listed = {}
        for path in sorted(paths):
            place = self._place(path)
            if place and place in stored:
                listed[path] = stored[place]
        listed |= {path: FileInfo(len(data), "staged") for path, data in self._pending.items()}
        return {path.removeprefix(self._prefix): info for path, info in listed.items() if path.startswith(self._prefix)}

    def get(self, path: str) -> bytes | None:
        path = self._prefix + path
        if path in self._pending:
            return self._pending[path]
        place = self._place(path)
        return self._target.get(place) if place else None

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        whole = self._prefix + path
        if whole not in self._pending:
            self._target.read_into(self._staged_or_final(whole), offset, buffer, version or None)
            return
        data = memoryview(self._pending[whole])[offset : offset + buffer.nbytes]
        if len(data) < buffer.nbytes:
            raise self.cut_short(path, offset + len(data))
        buffer.cast("B")[:] = data

    def version(self, path: str) -> str | None:
        return self._target.version(self._staged_or_final(self._prefix + path))

    def _staged_or_final(self, path: str) -> str:
        return STAGING + path if path in self._staged else path

    def _place(self, path: str) -> str | None:
        """Where a file lies until the target is published. None for one that will not be there then."""
        if path in self._staged and path != MANIFEST:
            return STAGING + path
        return None if path in self._hidden or path.startswith(JOURNAL) else path
