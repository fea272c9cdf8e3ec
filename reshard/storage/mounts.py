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


def bucket_mount(path: str) -> BucketMount | None:
    """The mounted bucket that a path is or would be on. Only Linux is asked."""
    try:
        with open(TABLE, "rb") as table:
            rows = [[_unescaped(word) for word in line.split(b" ")[:3]] for line in table]
    except OSError:
        return None
    inside = os.path.join(os.path.realpath(path), "")
    above = [row for row in rows if inside.startswith(os.path.join(row[1], ""))]
    source, _, kind = max(reversed(above), key=lambda row: len(row[1]), default=("", "", ""))  # the last one is on top
    program = source if kind == "fuse" else kind.removeprefix("fuse.")  # some give their name only as the source
    return BucketMount(program, _PROGRAMS[program]) if program in _PROGRAMS else None


def _unescaped(word: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), word))
