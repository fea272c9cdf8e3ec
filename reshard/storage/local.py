"""A folder on a local or shared disk."""

import contextlib
import errno
import os
import uuid
from collections.abc import Callable, Iterator, Sequence

from reshard.errors import InputError, StorageError
from reshard.storage.base import FileInfo, Store


class LocalStore(Store):
    remote = False

    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(path))

    def child(self, folder: str) -> "LocalStore":
        child = LocalStore(self.name(folder))
        child.side = self.side
        return child

    def files(self) -> dict[str, FileInfo]:
        if os.path.isfile(self.url):
            raise InputError(f"{self.url} is a file. Give the folder of the checkpoint.")
        found, seen = {}, set()
        for folder, subfolders, names in os.walk(self.url, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:  # a link that leads back up
                subfolders.clear()
                continue
            seen.add(real)
            subfolders.sort(key=lambda name, at=folder: os.path.islink(f"{at}/{name}"))  # type: ignore[misc]
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # a dangling link counts as a missing file
                    status = os.stat(f"{folder}/{name}")
                    found[f"{folder}/{name}"[len(self.url) + 1 :]] = FileInfo(status.st_size, _version(status))
        return found

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        with self._open(path, os.O_RDONLY, pinned=version is not None) as file:
            done = 0
            while done < len(buffer) and (count := os.preadv(file, [buffer[done:]], offset + done)):
                done += count
            if version is not None and _version(os.fstat(file)) != version:
                raise self.changed(path)
            if done < len(buffer):
                raise self.cut_short(path, offset + done)

    def get(self, path: str) -> bytes | None:
        if not os.path.isfile(self.name(path)):
            return None
        with self._open(path, os.O_RDONLY) as file, open(file, "rb", closefd=False) as stream:
            return stream.read()

    def put(self, path: str, data: bytes | memoryview) -> None:
        self._place(path, data, os.replace)

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._place(path, data, os.link)
        except StorageError as error:
            if isinstance(error.__cause__, FileExistsError):
                return False
            raise
        return True

    def _place(self, path: str, data: bytes | memoryview, move: Callable[[str, str], None]) -> None:
        partial = f"{path}.{uuid.uuid4().hex[:8]}.partial"
        try:
            with self._open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                _write(file, memoryview(data), 0)
                os.fsync(file)
                move(self.name(partial), self.name(path))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(self.name(partial))

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(self.name(path))
        with contextlib.suppress(OSError):  # stops at the first folder that still holds something
            while path := os.path.dirname(path):
                os.rmdir(self.name(path))

    def begin(self, path: str, size: int) -> str:
        with self._open(path, os.O_WRONLY | os.O_CREAT) as file:
            os.ftruncate(file, size)
        return "in-place"

    def write_part(self, path: str, upload: str, number: int, offset: int, data: memoryview) -> str:
        with self._open(path, os.O_WRONLY) as file:
            _write(file, data, offset)
            os.fdatasync(file)
        return ""

    def finish(self, path: str, upload: str, tags: Sequence[str]) -> None:
        """The parts are in place already."""

    def abort(self, path: str, upload: str) -> None:
        """Nothing is held open."""

    @contextlib.contextmanager
    def _open(self, path: str, flags: int, pinned: bool = False) -> Iterator[int]:
        try:
            if flags & os.O_CREAT:
                os.makedirs(os.path.dirname(self.name(path)), exist_ok=True)
            file = os.open(self.name(path), flags, 0o666)
            try:
                yield file
            finally:
                os.close(file)
        except OSError as error:
            if pinned and isinstance(error, FileNotFoundError):
                raise self.changed(path) from error
            verb = "read" if flags == os.O_RDONLY else "write"
            remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path and access"
            message = f"Cannot {verb} the {self.side} {self.name(path)}: {error.strerror}. {remedy}."
            raise StorageError(message) from error


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _write(file: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file, data[done:], offset + done)
