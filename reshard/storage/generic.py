"""A folder on any fsspec filesystem. A file's parts are kept as objects of their own until they are joined."""

import contextlib
import copy
import posixpath
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self, TypeVar

import fsspec
from zlib_ng import zlib_ng

from reshard.errors import InputError, ReshardError, StorageError
from reshard.storage.base import FileInfo, Store
from reshard.storage.options import parse, redact
from reshard.storage.retry import Patience, TransientError

T = TypeVar("T")
PARTS = ".reshard-parts"
BLOCK = 16 << 20  # fsspec returns bytes, so this bounds the copy that a read makes
_VERSIONS = ("generation", "etag", "ETag", "mtime", "last_modified", "modify", "modificationTime", "created")
_BROKEN_LINE = {"ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "IncompleteReadError"}


class FsspecStore(Store):
    extra = "the fsspec package for that protocol"

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url.rstrip("/")
        self._options = parse(options)
        self._patience: Patience = Patience.take_from(self._options)
        try:
            self._open()
        except ImportError:
            raise InputError(f"Cannot open {url}: install {self.extra}.") from None
        except Exception as error:
            text = redact(str(error), self._options).rstrip(".")
            raise InputError(f"Cannot open {url}: {text}. Check the URL and its storage options.") from None

    def _open(self) -> tuple[Any, str]:
        """The filesystem and this folder's path in it. fsspec keeps the instances, so a store pickles without one."""
        filesystem, root = fsspec.core.url_to_fs(self.url, **self._options)
        return filesystem, root.rstrip("/")

    def _do(self, verb: str, path: str, action: Callable[[Any, str], T], expect: type[OSError] | None = None) -> T:
        """Call the action with the filesystem and the full path. Failures other than `expect` become ours."""
        doing = f"{verb} the {self.side} {self.name(path).rstrip('/')}"

        def attempt() -> T:
            try:
                filesystem, root = self._open()
                filesystem.invalidate_cache()  # other processes write here too
                return action(filesystem, f"{root}/{path}".rstrip("/"))
            except (ReshardError, TransientError):
                raise
            except Exception as error:
                if expect and isinstance(error, expect):
                    raise
                text = redact(f"{type(error).__name__}: {error}", self._options).splitlines()[0].rstrip(".")
                if _BROKEN_LINE & {kind.__name__ for kind in type(error).__mro__}:
                    raise TransientError(text) from None
                raise StorageError(
                    f"Cannot {doing}: {text}. Check this side's credentials, and that the bucket exists and has room."
                ) from None

        return self._patience.run(doing, attempt)

    def child(self, folder: str) -> Self:
        protocol, _, path = self.url.partition("://")
        child = copy.copy(self)
        child.url = f"{protocol}://{posixpath.normpath(f'{path}/{folder}')}"
        return child

    def files(self) -> dict[str, FileInfo]:
        return {path: info for path, info in self._list("").items() if f"{PARTS}/" not in path}

    def _list(self, folder: str) -> dict[str, FileInfo]:
        def find(filesystem: Any, full: str) -> dict[str, FileInfo]:
            found = filesystem.find(full, detail=True)
            if not isinstance(found, dict):  # adlfs, when the path is a file
                raise InputError(f"{self.url} is a file. Give the folder of the checkpoint.")
            return {
                name[len(full) + 1 :]: _info(entry)
                for name, entry in found.items()
                if name.startswith(f"{full}/") and entry.get("type") == "file" and not name.endswith("/")
            }

        try:
            return self._do("list", folder, find, FileNotFoundError)
        except FileNotFoundError:
            return {}

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        def read(filesystem: Any, full: str) -> None:
            done = 0
            try:
                while done < len(buffer):
                    start, size = offset + done, min(BLOCK, len(buffer) - done)
                    if len(data := filesystem.cat_file(full, start=start, end=start + size)) != size:
                        raise TransientError(f"the reply had {len(data)} bytes, not {size}")
                    buffer[done : done + size] = data
                    done += size
            finally:
                # fsspec has no conditional read. A file that is unchanged after the read was unchanged during it.
                if version is not None or done < len(buffer):
                    filesystem.invalidate_cache()
                    now = _info(filesystem.info(full))
                    if version not in (None, now.version):
                        raise self.changed(path)
                    if now.size < offset + len(buffer):
                        raise self.cut_short(path, now.size)

        try:
            self._do("read", path, read, FileNotFoundError if version else None)
        except FileNotFoundError:
            raise self.changed(path) from None

    def get(self, path: str) -> bytes | None:
        try:
            return self._do("read", path, lambda filesystem, full: bytes(filesystem.cat_file(full)), FileNotFoundError)
        except FileNotFoundError:
            return None

    def put(self, path: str, data: bytes | memoryview) -> None:
        self._do("write", path, lambda filesystem, full: self._pipe(filesystem, full, bytes(data), "overwrite"))

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._do(
                "write", path, lambda filesystem, full: self._pipe(filesystem, full, data, "create"), FileExistsError
            )
        except FileExistsError:
            return self.get(path) == data  # our own first attempt, if its reply was lost
        return True

    def _pipe(self, filesystem: Any, full: str, data: bytes, mode: str) -> None:
        try:
            filesystem.pipe_file(full, data, mode=mode)
        except FileNotFoundError:  # a store with real folders. Its top one may be a bucket, and is never made
            if not filesystem.isdir(full[: full.find("/", 1)]):
                raise
            filesystem.makedirs(posixpath.dirname(full), exist_ok=True)
            filesystem.pipe_file(full, data, mode=mode)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._do("delete", path, lambda filesystem, full: filesystem.rm_file(full), FileNotFoundError)

    def begin(self, path: str, size: int) -> str:
        upload = uuid.uuid4().hex
        self.put(f"{path}{PARTS}/{upload}-open", b"")
        return upload

    def write_part(self, path: str, upload: str, number: int, offset: int, data: memoryview) -> str:
        self.put(f"{path}{PARTS}/{upload}-{number}", data)
        return f"{len(data)} {zlib_ng.crc32(data)}"

    def finish(self, path: str, upload: str, tags: Sequence[str]) -> None:
        held = self._list(path + PARTS)
        parts = {f"{upload}-{number}": tuple(map(int, tag.split())) for number, tag in enumerate(tags, 1)}
        if all(name in held and held[name].size == size for name, (size, _) in parts.items()):
            self._join(path, {f"{path}{PARTS}/{name}": (size, crc) for name, (size, crc) in parts.items()})
        elif f"{upload}-open" in held or self._size(path) != sum(size for size, _ in parts.values()):
            raise self.upload_gone(path)
        self.abort(path, upload)

    def _join(self, path: str, parts: Mapping[str, tuple[int, int]]) -> None:
        """Stream the parts, each with its size and CRC, into the file."""

        def stream(filesystem: Any, full: str) -> None:
            buffer = memoryview(bytearray(BLOCK))
            with filesystem.open(full, "wb", block_size=BLOCK) as file:
                for part, (size, expected) in parts.items():
                    crc = 0
                    for start in range(0, size, BLOCK):
                        self.read_into(part, start, block := buffer[: min(BLOCK, size - start)])
                        crc = zlib_ng.crc32(block, crc)
                        file.write(bytes(block))
                    if crc != expected:
                        raise self.upload_gone(path)

        try:
            self._do("write", path, stream)
        except ReshardError:
            self.delete(path)  # closing the file has published what it held
            raise

    def _size(self, path: str) -> int | None:
        try:
            return self._do("read", path, lambda filesystem, full: int(filesystem.size(full)), FileNotFoundError)
        except FileNotFoundError:
            return None

    def abort(self, path: str, upload: str) -> None:
        names = [name for name in self._list(path + PARTS) if name.startswith(f"{upload}-")]
        for name in sorted(names, key=lambda name: name != f"{upload}-open"):  # the marker first: see `finish`
            self.delete(f"{path}{PARTS}/{name}")
        self._tidy(path + PARTS)

    def _tidy(self, folder: str) -> None:
        """Remove the folder if the store has folders and this one is empty."""
        with contextlib.suppress(StorageError):
            self._do("delete", folder, lambda filesystem, full: filesystem.rmdir(full))

    def open_uploads(self, path: str) -> list[str]:
        return sorted({name.partition("-")[0] for name in self._list(path + PARTS)})


def _info(entry: Mapping[str, Any]) -> FileInfo:
    found = next((entry[name] for name in _VERSIONS if entry.get(name)), "")
    mark = str(found.timestamp() if isinstance(found, datetime) else found).strip('"')
    return FileInfo(int(entry["size"]), f"{entry['size']}-{mark}")
