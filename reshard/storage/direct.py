"""Move long runs of bytes between memory and a file, past the page cache.

Filling the cache with bytes that nobody will ask for again costs as much CPU as the rest of a conversion.
"""

import errno
import os
from collections.abc import Callable

import numpy as np

from reshard.dtypes import Values

PAGE = 4096
MIN_SIZE = 1 << 20  # shorter runs do better in the cache
_BLOCK = 64 << 10  # the largest page of any machine, so that no cached page holds bytes that went direct

Call = Callable[[int, list[memoryview], int], int]  # os.preadv or os.pwritev


def alignment(size: int) -> int:
    """A run goes direct only if its address and its offset in the file agree modulo this. Elements need 64."""
    return PAGE if size >= MIN_SIZE else 64


def page_aligned(size: int) -> Values:
    spare = np.empty(size + PAGE, np.uint8)
    start = -spare.ctypes.data % PAGE
    return spare[start : start + size]


def cached(call: Call, file: int, data: memoryview, offset: int) -> int:
    """Read or write through the cache. Returns how many bytes: all of them, unless the file ends first."""
    done = 0
    while done < len(data):
        count = call(file, [data[done:]], offset + done)
        if not count:
            break
        done += count
    return done


def uncached(call: Call, file: int, data: memoryview, offset: int) -> int:
    """The same, with the whole blocks going direct where the system and the alignment allow."""
    head = -offset % _BLOCK
    tail = (offset + len(data)) % _BLOCK
    aligned = len(data) >= MIN_SIZE and (np.frombuffer(data, np.uint8).ctypes.data - offset) % PAGE == 0
    done = 0
    if aligned and hasattr(os, "O_DIRECT"):
        done = cached(call, file, data[:head], offset)
        if done == head:
            done += _direct(call, file, data[head : len(data) - tail], offset + head)
    return done + cached(call, file, data[done:], offset + done)


def read_once(file: int, data: memoryview, offset: int) -> int:
    """Take what the cache has already, and leave the rest out of it."""
    if len(data) < MIN_SIZE or not hasattr(os, "RWF_NOWAIT"):
        return cached(os.preadv, file, data, offset)
    try:
        done = os.preadv(file, [data], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        done = 0
    except (OSError, NotImplementedError):  # NFS and FUSE cannot say, and do well to read ahead
        return cached(os.preadv, file, data, offset)
    return done + uncached(os.preadv, file, data[done:], offset + done)


def _direct(call: Call, file: int, data: memoryview, offset: int) -> int:
    import fcntl  # wherever O_DIRECT exists

    usual = fcntl.fcntl(file, fcntl.F_GETFL)
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, usual | os.O_DIRECT)
        return cached(call, file, data, offset)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        return 0  # this filesystem cannot, or wants another alignment
    finally:
        fcntl.fcntl(file, fcntl.F_SETFL, usual)
