"""Tell a mounted bucket from a disk."""

import errno
import os
import re
import tempfile
from typing import NamedTuple

TABLE = "/proc/self/mounts"
_ANY_SCHEME = "s3://, gs:// or az://"
_PROGRAMS = {
    "gcsfuse": "gs://",
    **dict.fromkeys(("mountpoint-s3", "s3fs", "goofys", "geesefs", "ossfs", "ossfs2", "cosfs"), "s3://"),
    **dict.fromkeys(("blobfuse", "blobfuse2"), "az://"),
    "rclone": _ANY_SCHEME,
}
# FUSE programs that let many handles write one file in place, whether or not they have hard links.
_DISKS = ("juicefs", "ceph", "ceph-fuse", "glusterfs", "mfs", "daos", "dfuse", "sshfs", "mergerfs", "fuse-overlayfs")
_CANNOT = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EINVAL, errno.EBADF, errno.EBUSY, errno.EMLINK)


class BucketMount(NamedTuple):
    program: str
    scheme: str  # by which reshard reaches the same bucket


class _Mount(NamedTuple):
    source: str
    folder: str
    kind: str


def bucket_mount(path: str) -> BucketMount | None:
    """The mounted bucket that a path is or would be on, by its program's name. Only Linux is asked."""
    program = _fuse_program(path)
    return BucketMount(program, _PROGRAMS[program]) if program in _PROGRAMS else None


def unnamed_bucket_mount(folder: str) -> BucketMount | None:
    """The same for a folder that exists, by a trial. GKE's gcsfuse, for one, gives only the bucket's name."""
    program = _fuse_program(folder)
    if not program or program in _DISKS or _acts_as_a_disk(folder):
        return None
    return BucketMount(f"FUSE ({program})", _ANY_SCHEME)


def _acts_as_a_disk(folder: str) -> bool:
    """gcsfuse takes writes at any offset, into a copy that other nodes do not see. But no bucket has hard links."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".reshard-trial-", buffering=0) as first:
        try:
            with open(first.name, "r+b", buffering=0) as second:
                os.pwrite(second.fileno(), b"2", 1)
            os.pwrite(first.fileno(), b"1", 0)
            os.link(first.name, f"{first.name}-link")
        except OSError as error:
            if error.errno in _CANNOT:
                return False
            raise
        os.unlink(f"{first.name}-link")
        return first.read() == b"12"


def _fuse_program(path: str) -> str:
    """The name of what has mounted a path through FUSE. Empty for any other filesystem."""
    inside = os.path.join(os.path.realpath(path), "")
    above = [mount for mount in _mounts() if inside.startswith(os.path.join(mount.folder, ""))]
    if not above:
        return ""
    mount = max(reversed(above), key=lambda mount: len(mount.folder))  # of two at one folder, the last is on top
    if mount.kind == "fuse":  # some give their name only as the source
        return mount.source
    return mount.kind.removeprefix("fuse.") if mount.kind.startswith("fuse.") else ""


def _mounts() -> list[_Mount]:
    try:
        with open(TABLE, "rb") as table:
            return [_Mount(*map(_unescaped, line.split(b" ")[:3])) for line in table]
    except OSError:
        return []


def _unescaped(word: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), word))
