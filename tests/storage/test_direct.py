"""Reads and writes past the page cache give the same bytes as those through it."""

import errno
import fcntl
import os

import numpy as np
import pytest

import reshard
from reshard.storage import direct, open_store
from tests.support import tiny

SIZE = 3 * direct.MIN_SIZE + 1234


def went_direct(file):
    return bool(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Whether each read and write went direct, and its size."""
    try:
        with open(tmp_path / "probe", "wb") as probe:
            fcntl.fcntl(probe, fcntl.F_SETFL, os.O_DIRECT)
    except (OSError, AttributeError):
        pytest.skip("this filesystem has no direct I/O")
    seen = []
    for name in ("preadv", "pwritev"):

        def noted(file, data, offset, *flags, real=getattr(os, name)):  # noqa: B008
            seen.append((went_direct(file), len(data[0])))
            return real(file, data, offset, *flags)

        monkeypatch.setattr(os, name, noted)
    return seen


def noise():
    data = direct.page_aligned(SIZE)
    data[:] = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    return data


@pytest.mark.parametrize("cut", [direct.MIN_SIZE, direct.MIN_SIZE + 1, direct.MIN_SIZE + 4096, direct.MIN_SIZE + 65535])
@pytest.mark.parametrize("refusing", [False, True])
def test_parts_that_share_a_page_are_both_kept(tmp_path, monkeypatch, calls, cut, refusing):
    def refuse(file, data, offset, real=os.pwritev):
        if went_direct(file):
            raise OSError(errno.EINVAL, "no direct I/O here")
        return real(file, data, offset)

    if refusing:
        monkeypatch.setattr(os, "pwritev", refuse)
    store, data = open_store(tmp_path), noise()
    upload = store.begin("file", SIZE)
    second = store.write_part("file", upload, 2, cut, data[cut:].data)
    store.finish("file", upload, [store.write_part("file", upload, 1, 0, data[:cut].data), second])
    assert (tmp_path / "file").read_bytes() == data.tobytes()
    assert any(way for way, _ in calls) != refusing


@pytest.mark.parametrize("length", [5, 70_000, 2 * direct.MIN_SIZE + 17, SIZE - 1])
def test_a_file_that_ends_early_is_noticed(tmp_path, length):
    (tmp_path / "file").write_bytes(noise()[:length])
    store = open_store(tmp_path)
    store.side = "target"
    with pytest.raises(reshard.InputError, match=f"cut short at byte {length}"):
        store.read_into("file", 3, direct.page_aligned(SIZE)[3:].data)


@pytest.mark.parametrize("held", [0, 4096, direct.MIN_SIZE + 8192])
def test_a_source_is_read_whole_whatever_part_of_it_is_cached(tmp_path, monkeypatch, calls, held):
    def preadv(file, data, offset, flags=0, real=os.preadv):
        if flags and not held:
            raise BlockingIOError
        return real(file, [data[0][: held - offset]] if flags else data, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    (tmp_path / "file").write_bytes(noise())
    into = direct.page_aligned(SIZE)[3:]
    open_store(tmp_path).read_into("file", 3, into.data)
    assert into.tobytes() == noise()[3:].tobytes()
    assert sum(size for way, size in calls if way) > SIZE - held - (128 << 10)


def test_a_conversion_and_its_read_back_leave_the_cache_alone(tmp_path, calls):
    tiny.save(tmp_path / "hf", "llama", vocab_size=65536)
    result = reshard.convert(tmp_path / "hf", tmp_path / "out", "megatron-legacy", tp=2)
    assert sum(size for way, size in calls if way) > 1.8 * result.write_bytes
