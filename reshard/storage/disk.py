"""The steps of which a local store's reads and writes are made. They raise OSError, which the store explains."""

import contextlib
import errno
import os
from collections import deque
from collections.abc import Iterator, Sequence

from reshard.errors import InputError
from reshard.storage import direct

MAX_FOLDER_DEPTH = 100
# A shared disk gives these when a handle goes stale, a client is evicted or a server restarts.
PASSING = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ESHUTDOWN)


@contextlib.contextmanager
def opened(name: str, flags: int) -> Iterator[int]:
    file = os.open(name, flags, 0o666)
    try:
        yield file
    finally:
        os.close(file)


def folders_below(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder once, with the names of its files.

    Links are followed last, so that a folder is listed under its own name and not under that of a link to it.
    """
    seen = set()
    tops = deque([root])
    while tops:
        links = []
        for folder, subfolders, names in os.walk(tops.popleft(), onerror=_raise_if_passing):
            if folder.count("/", len(root)) > MAX_FOLDER_DEPTH:
                raise InputError(f"{root} has folders past the limit of {MAX_FOLDER_DEPTH} deep. Move them out.")
            real = os.path.realpath(folder)
            if real in seen:
                subfolders.clear()
                continue
            seen.add(real)
            links += [f"{folder}/{name}" for name in subfolders if os.path.islink(f"{folder}/{name}")]
            yield folder, names
        tops.extend(sorted(links))


def _raise_if_passing(error: OSError) -> None:
    """A folder that is absent or closed to us is left out of a listing. One that failed for a moment must not be."""
    if error.errno in PASSING:
        raise error


def replace_once(name: str, new_name: str, inodes: Sequence[str]) -> None:
    """Rename a file for good, unless an earlier attempt has done so. It has one of these inodes."""
    try:
        os.replace(name, new_name)
    except FileNotFoundError:
        if str(os.stat(new_name).st_ino) not in inodes:
            raise
    sync_folder(os.path.dirname(new_name))


def make_folder(name: str) -> None:
    if not os.path.isdir(name):
        make_folder(os.path.dirname(name))
        with contextlib.suppress(FileExistsError):
            os.mkdir(name)
        sync_folder(os.path.dirname(name))


def sync_folder(name: str) -> None:
    """A new name survives a power cut only once its folder is synced. Some filesystems cannot, and need not."""
    try:
        with opened(name, os.O_RDONLY) as folder:
            os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def uncache(file: int, offset: int, size: int) -> None:
    """Give up whatever of a target went through the cache, so that a read-back reads the disk itself."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file, offset, size, os.POSIX_FADV_DONTNEED)


def write(file: int, data: memoryview, offset: int) -> None:
    if direct.uncached(os.pwritev, file, data, offset) < len(data):
        raise OSError(errno.ENOSPC, "the disk takes no more")
