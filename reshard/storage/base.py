"""What reshard asks of a place that holds files."""

import contextlib
import copy
import posixpath
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from reshard.errors import InputError, StorageError
from reshard.storage.locations import check_name
from reshard.storage.retry import RetryPolicy


class FileInfo(NamedTuple):
    size: int
    version: str  # changes when the file does: an ETag, or a modification time

    @property
    def stamp(self) -> str:
        """Changes whenever the bytes may have, which on a disk is more often than the version does."""
        return self.version


class UploadGoneError(StorageError):
    """The store no longer knows the upload: it was completed, aborted or has expired."""

    path = ""


class Reader(ABC):
    """A folder to read, local or remote. Paths are relative to it. It can be pickled and used from many threads."""

    url: str
    side = "checkpoint"  # "source" or "target", for messages
    remote = True  # whether requests are slow enough to be worth overlapping
    copies_bodies = True  # whether its client may hold a whole copy of what it reads or writes
    _retry: RetryPolicy | None = None  # shared with the stores of its folders
    heads: Mapping[tuple[str, str | None], bytearray] = {}  # files' first bytes that are at hand, by path and version

    @abstractmethod
    def child(self, folder: str) -> "Reader":
        """The store of a folder below this one, or of the one above for '..'."""

    @abstractmethod
    def files(self) -> dict[str, FileInfo]:
        """Every file below the folder. Empty if there is no such folder."""

    @abstractmethod
    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        """Fill the buffer, or raise. With a version, raise if the file has changed."""

    @abstractmethod
    def get(self, path: str) -> bytes | None:
        """A whole file, or None if there is none."""

    def first_bytes(self, path: str, size: int) -> bytes | None:
        """At most this much of a file that was never listed, and so may be huge. None if there is none."""
        data = self.get(path)
        return None if data is None else data[:size]

    def version(self, path: str) -> str | None:
        """The file's, as `files` gives it. None if there is no such file."""
        folder, name = posixpath.split(path)
        info = self.child(folder).files().get(name)
        return info.version if info else None

    def is_touched(self, path: str, listed: FileInfo) -> bool:
        """Whether a file's bytes may have changed since it was listed, in a way that a pinned read would miss."""
        return False

    def close(self) -> None:
        """End the idle connections that it shares with the stores of its folders. A later request makes new ones."""
        return

    @contextlib.contextmanager
    def stopping(self) -> Iterator[None]:
        """Within this block, requests give up instead of waiting, so that the threads making them end soon."""
        stopped = self._retry.stopped if self._retry else threading.Event()
        stopped.set()
        try:
            yield
        finally:
            stopped.clear()

    def read(self, path: str, offset: int, size: int, version: str | None = None) -> bytearray:
        head = self.heads.get((path, version))
        if head and offset + size <= len(head):
            return head[offset : offset + size]
        data = bytearray(size)
        if size:
            self.read_into(path, offset, memoryview(data), version)
        return data

    def name(self, path: str) -> str:
        """A file's full name, for messages."""
        if self.remote:
            check_name(self.url, path)
        return f"{self.url}/{path}"

    def changed(self, path: str) -> InputError:
        return InputError(f"{self.name(path)} changed while it was being read. Start again when it is final.")

    def cut_short(self, path: str, end: int) -> InputError:
        return InputError(f"{self.name(path)} is cut short at byte {end}. Copy it again.")

    def __getstate__(self) -> dict[str, Any]:
        """`heads` go neither to a worker nor to the store of another folder."""
        return {name: value for name, value in vars(self).items() if name != "heads"}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"


class Writer(Reader):
    """A folder that can also be written."""

    equal_parts = False  # whether every part of a file but the last must be the same size
    copies_parts = False  # whether joining a file's parts reads and writes them all again

    @abstractmethod
    def child(self, folder: str) -> "Writer": ...

    @abstractmethod
    def put(self, path: str, data: bytes | memoryview) -> None:
        """Write a whole file, so that no reader sees a part of it."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Write a whole file only if there is none. Of two racing callers with different data, one gets False."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file if it is there."""

    @abstractmethod
    def begin(self, path: str, size: int) -> str:
        """Start a file that is written in parts, and return the upload's id."""

    @abstractmethod
    def write_part(self, path: str, upload: str, number: int, offset: int, data: memoryview) -> str:
        """Write one part, numbered from 1, and return its tag."""

    @abstractmethod
    def finish(self, path: str, upload: str, tags: Sequence[str]) -> None:
        """Join the parts. Doing so twice is harmless; an upload that was lost raises UploadGoneError."""

    @abstractmethod
    def abort(self, path: str, upload: str) -> None:
        """Give up an upload, if it is still open."""

    def check_target(self) -> None:
        """Raise if it is known, without leaving anything there, that no checkpoint can be written here."""
        return

    def choose_checksum(self, probe: str) -> None:
        """Settle on a checksum that the store checks, by damaged writes of this file."""
        return

    @property
    def checks_writes(self) -> bool:
        """False once `choose_checksum` has found none. A `put` then reads its file back, and parts are unguarded."""
        return True

    def open_uploads(self, path: str) -> list[str]:
        """The ids of this file's unfinished uploads, where the store keeps any."""
        return []

    def holds_part(self, path: str, upload: str, size: int, offset: int, tag: str, data: memoryview) -> bool:
        """Whether the part with this tag is these bytes, in a file of this size. False if the store cannot tell."""
        return False

    def rename(self, path: str, new_path: str) -> bool:
        """Give a file another name without copying it. False where the store cannot."""
        return False

    def annotate(self, path: str, note: str) -> None:
        """Attach a note to a file, outside its bytes, where the store can. It goes when the file is replaced."""
        return

    def annotation(self, path: str) -> str | None:
        return None

    def interrupted_writes(self) -> list[tuple[str, str]]:
        """Paths and ids for `abort`, on a store where even a `put` leaves something behind when it is killed."""
        return []

    def upload_gone(self, path: str) -> UploadGoneError:
        error = UploadGoneError(
            f"The upload of {self.name(path)} was aborted or has expired. Run the same command again to redo that file."
        )
        error.path = path
        return error


class PrefixReader(Reader):
    """A store whose folders are only the beginnings of its keys."""

    _root: str  # the URL of the top folder

    def _enter(self, folder: str) -> Self:
        folder = posixpath.normpath(f"/{folder}").strip("/")
        self._prefix = f"{folder}/" if folder else ""
        self.url = f"{self._root}/{folder}".rstrip("/")
        return self

    def child(self, folder: str) -> Self:
        return copy.copy(self)._enter(self._prefix + folder)


def safe_path(path: object, named_by: str) -> str:
    """A file name taken from a checkpoint, which must stay inside that checkpoint."""
    if not isinstance(path, str) or "\0" in path or "\\" in path or {"", ".", ".."} & set(path.split("/")):
        raise InputError(f"{named_by} names the file {path!r}, which is outside the checkpoint. Do not trust it.")
    return path
