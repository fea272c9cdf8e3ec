"""A folder on a local or shared disk."""

import contextlib
import errno
import functools
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from reshard.errors import InputError, StorageError
from reshard.storage import direct, disk
from reshard.storage.base import FileInfo, Writer
from reshard.storage.mounts import BucketMount, bucket_mount, unnamed_bucket_mount
from reshard.storage.retry import RetryPolicy, TransientError

P = ParamSpec("P")
T = TypeVar("T")
_DRAFT = re.compile(r"(?P<path>.+)\.(?P<upload>[0-9a-f]{12})\.reshard-draft")
_NOTE = "user.reshard"  # an extended attribute


class DiskFileInfo(FileInfo):
    """A program can set a file's modification time back, but not its change time.

    That is no part of the version, which nodes compare and reads are pinned to, because a chmod moves it too.
    """

    _status_change: str

    @classmethod
    def of(cls, status: os.stat_result) -> "DiskFileInfo":
        info = cls(status.st_size, _version(status))
        info._status_change = f"{status.st_ino}-{status.st_ctime_ns}"
        return info

    @property
    def stamp(self) -> str:
        return f"{self.version}-{self._status_change}"


def _retried(method: Callable[Concatenate["LocalStore", P], T]) -> Callable[Concatenate["LocalStore", P], T]:
    """Run a method again after a fault that may pass. It opens its own handles, and does no harm when repeated."""

    @functools.wraps(method)
    def retrying(store: "LocalStore", /, *args: P.args, **keywords: P.kwargs) -> T:
        return store._retry.run(f"use the {store.side} {store.url}", lambda: method(store, *args, **keywords))

    return retrying


class LocalStore(Writer):
    remote = False
    copies_bodies = False

    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(path))
        self._retry: RetryPolicy = RetryPolicy()

    def child(self, folder: str) -> "LocalStore":
        child = LocalStore(self.name(folder))
        child.side = self.side
        child._retry = self._retry
        return child

    @functools.cached_property
    def _mount(self) -> BucketMount | None:
        return bucket_mount(self.url)

    @_retried
    def check_target(self) -> None:
        nearest = self.url
        while not os.path.lexists(nearest):  # a folder made here and removed again might be another job's by then
            nearest = os.path.dirname(nearest)
        with self._explaining("write", ""):
            if mount := self._mount or unnamed_bucket_mount(nearest):
                raise InputError(
                    f"{self.url} is in a bucket that {mount.program} has mounted, where parts of a file cannot be "
                    f"written in place as on a disk. Give the bucket's own {mount.scheme} URL as the target."
                )
            with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
                file.write(b"\0")

    def files(self) -> dict[str, FileInfo]:
        return {path: info for path, info in self._listing() if not _DRAFT.fullmatch(path)}

    @_retried
    def _listing(self) -> list[tuple[str, FileInfo]]:
        with self._explaining("list", ""):
            return list(self._walk())

    def _walk(self) -> Iterator[tuple[str, FileInfo]]:
        if os.path.isfile(self.url):
            raise InputError(f"{self.url} is a file. Give the folder of the checkpoint.")
        for folder, names in disk.folders_below(self.url):
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # a dangling link counts as a missing file
                    status = os.stat(f"{folder}/{name}")
                    yield f"{folder}/{name}"[len(self.url) + 1 :], DiskFileInfo.of(status)

    @_retried
    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        gone = None if version is None else self.changed
        with self._explaining("read", path, gone), disk.opened(self.name(path), os.O_RDONLY) as file:
            if self.side == "target":
                done = direct.uncached(os.preadv, file, buffer, offset)
                disk.uncache(file, offset, done)
            else:
                done = direct.read_once(file, buffer, offset)
            if version is not None and _version(os.fstat(file)) != version:
                raise self.changed(path)
            if done < len(buffer):
                raise self.cut_short(path, offset + done)

    @_retried
    def version(self, path: str) -> str | None:
        with self._explaining("read", path), contextlib.suppress(FileNotFoundError):
            return _version(os.stat(self.name(path)))
        return None

    @_retried
    def is_touched(self, path: str, listed: FileInfo) -> bool:
        with self._explaining("read", path, self.changed):
            return DiskFileInfo.of(os.stat(self.name(path))).stamp != listed.stamp

    def get(self, path: str) -> bytes | None:
        return self.first_bytes(path, -1)

    @_retried
    def first_bytes(self, path: str, size: int) -> bytes | None:
        with self._explaining("read", path):
            try:
                with open(self.name(path), "rb") as file:
                    return file.read(size)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

    @_retried
    def put(self, path: str, data: bytes | memoryview) -> None:
        if self._mount:  # it may have no rename, and shows a file only once that is closed
            with self._explaining("write", path):
                os.makedirs(os.path.dirname(self.name(path)), exist_ok=True)
                Path(self.name(path)).write_bytes(data)
            return
        with self._drafted(path, data) as draft:
            os.replace(draft, self.name(path))

    @_retried
    def create(self, path: str, data: bytes) -> bool:
        with self._drafted(path, data) as draft:
            try:
                os.link(draft, self.name(path))
            except FileExistsError:
                return self.get(path) == data  # NFS says this of our own link, if it had to ask twice
            except OSError:  # no hard links here, so a reader may find the file empty for a moment
                try:
                    os.close(os.open(self.name(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
                except FileExistsError:
                    return self.get(path) == data
                os.replace(draft, self.name(path))
        return True

    @contextlib.contextmanager
    def _drafted(self, path: str, data: bytes | memoryview) -> Iterator[str]:
        """The data on disk under another name, for the block to move into place."""
        draft = self.name(_draft(path, secrets.token_hex(6)))
        try:
            with self._explaining("write", path):
                disk.make_folder(os.path.dirname(draft))
                with disk.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                    disk.write(file, memoryview(data), 0)
                    os.fsync(file)
                    disk.uncache(file, 0, len(data))
                yield draft
                disk.sync_folder(os.path.dirname(draft))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    @_retried
    def delete(self, path: str) -> None:
        root = os.path.realpath(self.url)
        if os.path.commonpath([root, os.path.realpath(os.path.dirname(self.name(path)))]) != root:
            raise InputError(f"{self.name(path)} lies behind a link that leaves {self.url}. Remove it yourself.")
        with self._explaining("delete", path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(self.name(path))
        with contextlib.suppress(OSError):  # stops at the first folder that still holds something
            while path := os.path.dirname(path):
                os.rmdir(self.name(path))

    @_retried
    def begin(self, path: str, size: int) -> str:
        """Parts go into a draft, so a file with holes never has its real name, and no other job can write to it."""
        upload = secrets.token_hex(6)
        draft = self.name(_draft(path, upload))
        with self._explaining("write", path):
            disk.make_folder(os.path.dirname(draft))
            with disk.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                os.ftruncate(file, size)
            disk.sync_folder(os.path.dirname(draft))
        return upload

    @_retried
    def write_part(self, path: str, upload: str, number: int, offset: int, data: memoryview) -> str:
        with (
            self._explaining("write", path, self.upload_gone),
            disk.opened(self.name(_draft(path, upload)), os.O_WRONLY) as file,
        ):
            disk.write(file, data, offset)
            getattr(os, "fdatasync", os.fsync)(file)
            disk.uncache(file, offset, len(data))
            return str(os.fstat(file).st_ino)

    @_retried
    def finish(self, path: str, upload: str, tags: Sequence[str]) -> None:
        with self._explaining("write", path, self.upload_gone):
            disk.replace_once(self.name(_draft(path, upload)), self.name(path), tags)

    def abort(self, path: str, upload: str) -> None:
        self.delete(_draft(path, upload))

    @_retried
    def open_uploads(self, path: str) -> list[str]:
        folder, name = os.path.split(self.name(path))
        if not os.path.isdir(folder):
            return []
        with self._explaining("list", os.path.dirname(path)):
            drafts = map(_DRAFT.fullmatch, os.listdir(folder))
        return [draft["upload"] for draft in drafts if draft and draft["path"] == name]

    @_retried
    def holds_part(self, path: str, upload: str, size: int, offset: int, tag: str, data: memoryview) -> bool:
        draft = _draft(path, upload)
        with self._explaining("read", path, self.upload_gone):
            status = os.stat(self.name(draft))
        return status.st_size == size and self.read(draft, offset, len(data)) == data

    def rename(self, path: str, new_path: str) -> bool:
        self._move(path, new_path, self._inode(path))
        return True

    @_retried
    def _inode(self, path: str) -> str:
        with self._explaining("read", path):
            return str(os.stat(self.name(path)).st_ino)

    @_retried
    def _move(self, path: str, new_path: str, inode: str) -> None:
        with self._explaining("write", new_path):
            disk.make_folder(os.path.dirname(self.name(new_path)))
            disk.replace_once(self.name(path), self.name(new_path), [inode])

    def annotate(self, path: str, note: str) -> None:
        if hasattr(os, "setxattr"):
            with contextlib.suppress(OSError):  # not every filesystem has extended attributes
                os.setxattr(self.name(path), _NOTE, note.encode())

    def annotation(self, path: str) -> str | None:
        if hasattr(os, "getxattr"):
            with contextlib.suppress(OSError):
                return os.getxattr(self.name(path), _NOTE).decode(errors="replace")
        return None

    def interrupted_writes(self) -> list[tuple[str, str]]:
        drafts = (_DRAFT.fullmatch(path) for path, _ in self._listing())
        return [(draft["path"], draft["upload"]) for draft in drafts if draft]

    @contextlib.contextmanager
    def _explaining(self, verb: str, path: str, if_missing: Callable[[str], Exception] | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if if_missing and isinstance(error, FileNotFoundError):
                raise if_missing(path) from error
            if error.errno in disk.PASSING:
                fault = f"{error.strerror}, on trying to {verb} {path or 'it'}"
                raise TransientError(fault, "Check the disk, or its server") from error
            remedy = "Check the path and its permissions"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                remedy = "Free some space, then run the same command again"
            raise StorageError(
                f"Cannot {verb} the {self.side} {self.name(path).rstrip('/')}: {error.strerror}. {remedy}."
            ) from error


def _draft(path: str, upload: str) -> str:
    draft = f"{path}.{upload}.reshard-draft"
    if not _DRAFT.fullmatch(draft):
        raise InputError(
            f"{upload!r} is not the id of an upload to {path}. The journal is damaged: use `reshard clean`."
        )
    return draft


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"
