"""Tell a mounted bucket from a disk."""

import os
import re
from typing import NamedTuple

TABLE = "/proc/self/mounts"
_PROGRAMS = {
    "gcsfuse": "gs://",
    **dict.fromkeys(("mountpoint-s3", "s3fs", "goofys", "geesefs"), "s3://"),
    **dict.fromkeys(("blobfuse", "blobfuse2"), "az://"),
    "rclone": "s3://, gs:// or az://",
}


class BucketMount(NamedTuple):
    program: str
    scheme: str  # by which reshard reaches the same bucket


class _Mount(NamedTuple):
    source: str
    folder: str
    kind: str


def bucket_mount(path: str) -> BucketMount | None:
    """The mounted bucket that a path is or would be on. Only Linux is asked."""
    inside = os.path.join(os.path.realpath(path), "")
    above = [mount for mount in _mounts() if inside.startswith(os.path.join(mount.folder, ""))]
    if not above:
        return None
    mount = max(reversed(above), key=lambda mount: len(mount.folder))  # of two at one folder, the last is on top
    # Some give their name only as the source.
    program = mount.source if mount.kind == "fuse" else mount.kind.removeprefix("fuse.")
    return BucketMount(program, _PROGRAMS[program]) if program in _PROGRAMS else None


def _mounts() -> list[_Mount]:
    try:
        with open(TABLE, "rb") as table:
            return [_Mount(*map(_unescaped, line.split(b" ")[:3])) for line in table]
    except OSError:
        return []


def _unescaped(word: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), word))
