"""Tell glibc when to keep freed memory, and when to give it back. Elsewhere these do nothing."""

import ctypes

# glibc's numbers for two of mallopt's settings.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
KEPT_BYTES = 64 << 20  # of freed memory, for the next weight


def keep_freed_memory() -> None:
    """Each weight would be mapped and unmapped, and the first touch of memory costs more than reading the weight."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(M_MMAP_THRESHOLD, KEPT_BYTES // 2)
        tune(M_TRIM_THRESHOLD, KEPT_BYTES)


def give_back_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
