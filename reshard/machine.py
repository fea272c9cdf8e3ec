"""What this machine, or the container that we are in, has to give."""

import os
from pathlib import Path


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory() -> int:
    """The bytes that this process could still take. Half of the machine's, where Linux's files do not say."""
    try:
        free = _field("/proc/meminfo", "MemAvailable:") << 10
    except (OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(free, limit - _field("/sys/fs/cgroup/memory.stat", "anon"))
    except (OSError, ValueError):
        return free


def _field(path: str, name: str) -> int:
    words = Path(path).read_text().split()
    return int(words[words.index(name) + 1])
