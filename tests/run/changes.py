"""Ways to disturb a conversion and its files."""

import contextlib
import json
import os

import pytest

import reshard
from reshard.errors import StorageError
from tests.support.trials import digests

SMALL = {"hidden": 64, "ffn": 128, "layers": 2}


def flip_unseen(path, offset=None):
    """Change one bit of a file, in its middle unless told where, and keep its size and modification time."""
    before = path.stat()
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def die_at(point, *arguments, **options):
    """Convert until the job calls `point`, an owner and the name of its function."""

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError, match="Died"):
        patch.setattr(*point, die)
        reshard.convert(*arguments, **options)


def record(folder):
    return json.loads((folder / "reshard.json").read_text())


def stages(result):
    return [stage["stage"] for stage in result.stages]


def visible(place):
    return {path: value for path, value in digests(place).items() if not path.startswith(".reshard/")}


def die(*arguments):
    raise StorageError("Died.")


@contextlib.contextmanager
def once_before(owner, name, action):
    real, actions = getattr(owner, name), [action]

    def hooked(*arguments, **named):
        if actions:
            actions.pop()()
        return real(*arguments, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, hooked)
        yield
    assert not actions


FAILED = {"ok": False, "first_mismatch": {"message": "Planted."}, "world_size": 1}
