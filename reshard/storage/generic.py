"""A folder on any fsspec filesystem. A file's parts are kept as objects of their own until they are joined."""

import contextlib
import copy
import inspect
import posixpath
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self, TypeVar

import fsspec
from zlib_ng import zlib_ng

from reshard.errors import InputError, ReshardError, StorageError, memory_explained
from reshard.storage.base import FileInfo, Writer
from reshard.storage.generic_errors import network_error, summary
from reshard.storage.options import nearest_option, parse, require_known
from reshard.storage.parallel import overlapped
from reshard.storage.redaction import redact, remember
from reshard.storage.retry import (
    RETRY_OPTIONS,
    RetryPolicy,
    TransientError,
)

T = TypeVar("T")
Action = Callable[[Any, str], T]  # takes the filesystem and the full path
PARTS = ".reshard-parts"
BLOCK = 16 << 20  # fsspec returns bytes, so this bounds the copy that a read makes
_VERSIONS = ("generation", "etag", "ETag", "mtime", "last_modified", "modify", "modificationTime", "created")
_OF_EVERY_FILESYSTEM = ("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache")


class StoredPart(NamedTuple):
    size: int
    crc: int


class FsspecStore(Writer):
    extra = "the fsspec package for that protocol"
    copies_parts = True
    lists_its_options = False  # whether its filesystem's signature has them all. Some hand others on to a client

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url.rstrip("/")
        self._options = parse(options)
        self._retry: RetryPolicy = RetryPolicy.take_from(self._options)
        remember(self._options)
        try:
            self._require_known_options()
            self._open()
        except ImportError:
            raise InputError(f"Cannot open {url}: install {self.extra}.") from None
        except (MemoryError, InputError):
            raise
        except Exception as error:
            text = redact(str(error)).rstrip(".")
            raise InputError(f"Cannot open {url}: {text}. Check the URL and its storage options.") from None

    def _require_known_options(self) -> None:
        """fsspec's filesystems pass over a name that they do not know, so a misspelt one would do nothing."""
        known = {*RETRY_OPTIONS, *_OF_EVERY_FILESYSTEM}
        for kind in self._filesystem_class().__mro__:
            known.update(inspect.signature(kind.__init__).parameters)  # type: ignore[misc]
        known -= {"self", "args", "kwargs", "storage_options"}
        names = list(self._options)
        if not self.lists_its_options:
            names = [name for name in names if nearest_option(name, known, least=0.85)]
        require_known(names, known, self.url)

    def _filesystem_class(self) -> type:
        kind: type = fsspec.get_filesystem_class(self.url.partition("://")[0].partition("::")[0])
        return kind

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        remember(self._options)  # in a worker's process too

    def _open(self) -> tuple[Any, str]:
        """The filesystem and this folder's path in it. fsspec keeps the instances, so a store pickles without one."""
        filesystem, root = fsspec.core.url_to_fs(self.url, **self._options)
        return filesystem, root.rstrip("/")

    def _do(self, verb: str, path: str, action: Action[T], expect: type[OSError] | None = None) -> T | None:
        """The action's result, or None if it raises `expect`. Other failures become ours."""
        doing = f"{verb} the {self.side} {self.name(path).rstrip('/')}"

        def attempt() -> T | None:
            try:
                filesystem, root = self._open()
                filesystem.invalidate_cache()  # other processes write here too
                return action(filesystem, f"{root}/{path}".rstrip("/"))
            except (ReshardError, TransientError, MemoryError):
                raise
            except Exception as error:
                if fault := network_error(error, doing):
                    raise fault from None
                if expect and isinstance(error, expect):
                    return None
                text = summary(error)
                raise StorageError(
                    f"Cannot {doing}: {text}. Check this side's credentials, and that the bucket exists and has room."
                ) from None

        with memory_explained(f"trying to {doing}"):
            return self._retry.run(doing, attempt)

    def child(self, folder: str) -> Self:
        protocol, _, rest = self.url.partition("://")
        path = rest
        if "[" not in rest:  # where :: is no part of an IPv6 address, it leads to the next URL of a chain
            path, _, _ = rest.partition("::")
        outer = rest.removeprefix(path)
        child = copy.copy(self)
        child.url = f"{protocol}://{posixpath.normpath(f'{path}/{folder}')}{outer}"
        return child

    def files(self) -> dict[str, FileInfo]:
        return {path: info for path, info in self._list("").items() if f"{PARTS}/" not in path}

    def _list(self, folder: str) -> dict[str, FileInfo]:
        def find(filesystem: Any, full: str) -> dict[str, FileInfo]:
            entries = filesystem.find(full, detail=True)
            if not isinstance(entries, dict):  # adlfs, when the path is a file
                raise InputError(f"{self.url} is a file. Give the folder of the checkpoint.")
            return {
                name[len(full) + 1 :]: _info(entry)
                for name, entry in entries.items()
                if name.startswith(f"{full}/") and entry.get("type") == "file" and not name.endswith("/")
            }

        return self._do("list", folder, find, FileNotFoundError) or {}

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        def read(filesystem: Any, full: str) -> bool:
            done = 0
            pinned = True
            try:
                while done < len(buffer):
                    start = offset + done
                    size = min(BLOCK, len(buffer) - done)
                    data, of_version = self._range(filesystem, full, start, start + size, version)
                    pinned &= of_version
                    if len(data) != size:
                        raise TransientError(f"the reply had {len(data)} bytes, not {size}")
                    buffer[done : done + size] = data
                    done += size
            finally:
                # A file that is unchanged after the read was unchanged during it.
                if (version is not None and not pinned) or done < len(buffer):
                    filesystem.invalidate_cache()
                    now = _info(filesystem.info(full))
                    if version not in (None, now.version):
                        raise self.changed(path)
                    if now.size < offset + len(buffer):
                        raise self.cut_short(path, now.size)
            return True

        if not self._do("read", path, read, FileNotFoundError if version else None):
            raise self.changed(path)

    def _range(self, filesystem: Any, full: str, start: int, end: int, version: str | None) -> tuple[bytes, bool]:
        """The bytes, and whether the server vouches that they are of that version. fsspec has no conditional read."""
        return filesystem.cat_file(full, start=start, end=end), False

    def version(self, path: str) -> str | None:
        def ask(filesystem: Any, full: str) -> str:
            filesystem.invalidate_cache()
            return _info(filesystem.info(full)).version

        return self._do("read", path, ask, FileNotFoundError)

    def get(self, path: str) -> bytes | None:
        return self._do("read", path, lambda filesystem, full: bytes(filesystem.cat_file(full)), FileNotFoundError)

    def first_bytes(self, path: str, size: int) -> bytes | None:
        def read(filesystem: Any, full: str) -> bytes:
            stored = filesystem.size(full) or 0  # adlfs gives None for a folder
            if stored <= size:
                return bytes(filesystem.cat_file(full))
            return bytes(filesystem.cat_file(full, start=0, end=size))

        return self._do("read", path, read, FileNotFoundError)

    def put(self, path: str, data: bytes | memoryview) -> None:
        self._do("write", path, lambda filesystem, full: self._pipe(filesystem, full, data, "overwrite"))

    def create(self, path: str, data: bytes) -> bool:
        def make(filesystem: Any, full: str) -> bool:
            self._pipe(filesystem, full, data, "create")
            return True

        # What is there may be our own first attempt, if its reply was lost.
        return self._do("write", path, make, FileExistsError) or self.get(path) == data

    def _pipe(self, filesystem: Any, full: str, data: bytes | memoryview, mode: str) -> None:
        data = bytes(data)
        try:
            filesystem.pipe_file(full, data, mode=mode)
        except FileNotFoundError:  # a store with real folders. Its top one may be a bucket, and is never made
            if not filesystem.isdir(full[: full.find("/", 1)]):
                raise
            filesystem.makedirs(posixpath.dirname(full), exist_ok=True)
            filesystem.pipe_file(full, data, mode=mode)

    def delete(self, path: str) -> None:
        self._do("delete", path, lambda filesystem, full: filesystem.rm_file(full), FileNotFoundError)

    def begin(self, path: str, size: int) -> str:
        upload = uuid.uuid4().hex
        self.put(f"{path}{PARTS}/{upload}-open", b"")
        return upload

    def write_part(self, path: str, upload: str, number: int, offset: int, data: memoryview) -> str:
        self.put(f"{path}{PARTS}/{upload}-{number}", data)
        return _tag(data)

    def finish(self, path: str, upload: str, tags: Sequence[str]) -> None:
        stored = self._list(path + PARTS)
        parts = {}
        for number, tag in enumerate(tags, 1):
            size, crc = tag.split()
            parts[f"{upload}-{number}"] = StoredPart(int(size), int(crc))
        if not self._join(path, upload, parts, stored):
            # An earlier attempt may have joined them, and it removes the marker before any part.
            whole_size = sum(part.size for part in parts.values())
            if f"{upload}-open" in stored or self._size(path) != whole_size:
                raise self.upload_gone(path)
        self.abort(path, upload)

    def _join(self, path: str, upload: str, parts: Mapping[str, StoredPart], stored: Mapping[str, FileInfo]) -> bool:
        """Stream the parts, each with its size and CRC, into the file. False if the store does not hold them all."""
        if not all(name in stored and stored[name].size == part.size for name, part in parts.items()):
            return False

        def stream(filesystem: Any, full: str) -> None:
            buffer = memoryview(bytearray(BLOCK))
            with filesystem.open(full, "wb", block_size=BLOCK) as file:
                for part, (size, expected) in parts.items():
                    crc = 0
                    for start in range(0, size, BLOCK):
                        block = buffer[: min(BLOCK, size - start)]
                        self.read_into(f"{path}{PARTS}/{part}", start, block)
                        crc = zlib_ng.crc32(block, crc)
                        file.write(bytes(block))
                    if crc != expected:
                        raise self.upload_gone(path)

        try:
            self._do("write", path, stream)
        except ReshardError:
            self.delete(path)  # closing the file has published what it held
            raise
        return True

    def holds_part(self, path: str, upload: str, size: int, offset: int, tag: str, data: memoryview) -> bool:
        return tag == _tag(data)

    def _size(self, path: str) -> int | None:
        return self._do("read", path, lambda filesystem, full: int(filesystem.size(full)), FileNotFoundError)

    def abort(self, path: str, upload: str) -> None:
        names = {f"{path}{PARTS}/{name}" for name in self._list(path + PARTS) if name.startswith(f"{upload}-")}
        marker = {f"{path}{PARTS}/{upload}-open"}
        for batch in (names & marker, names - marker):  # the marker first: see `finish`
            overlapped(self.delete, batch)
        self._rmdir(path + PARTS)

    def _rmdir(self, folder: str) -> None:
        """Remove the folder if the store has folders and this one is empty."""
        with contextlib.suppress(StorageError):
            self._do("delete", folder, lambda filesystem, full: filesystem.rmdir(full))

    def open_uploads(self, path: str) -> list[str]:
        return sorted({name.partition("-")[0] for name in self._list(path + PARTS)})


def _tag(data: memoryview) -> str:
    return f"{len(data)} {zlib_ng.crc32(data)}"


def _info(entry: Mapping[str, Any]) -> FileInfo:
    version = next((entry[name] for name in _VERSIONS if entry.get(name)), "")
    if isinstance(version, datetime):
        version = version.timestamp()
    mark = str(version).strip('"')
    return FileInfo(int(entry["size"]), f"{entry['size']}-{mark}")
