"""What every writable store must do, on the real client and a real or emulated server."""

import pickle
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from reshard.errors import InputError, StorageError
from reshard.storage import open_store
from reshard.storage.base import UploadGoneError

PART = 5 << 20
DATA = random.Random(0).randbytes(2 * PART + 1000)
SERVED = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3", "gcs", "azure")]


@pytest.fixture(params=["local", "memory", *SERVED])
def store(request, tmp_path):
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        url, options = bucket.url, bucket.options
    else:
        url, options = {"local": (tmp_path, {}), "memory": ("memory://bucket", {})}.get(
            request.param
        ) or request.getfixturevalue(request.param)
    opened = open_store(f"{url}/{uuid.uuid4().hex}/", options)
    opened.side = "target"
    return pickle.loads(pickle.dumps(opened))


def write_parts(store, path, size=PART, data=DATA):
    upload, offsets = store.begin(path, len(data)), range(0, len(data), size)
    view = memoryview(data)
    tags = [store.write_part(path, upload, at // size + 1, at, view[at : at + size]) for at in reversed(offsets)]
    return upload, tags[::-1]


def test_files_are_written_listed_read_and_deleted(store):
    assert store.files() == {}
    assert store.get("absent") is None
    store.put("a b/c+d%20.bin", memoryview(DATA))
    store.put("empty", b"")
    store.child("../" + store.url.rpartition("/")[2] + "-neighbour").put("other", b"x")
    assert {path: info.size for path, info in store.files().items()} == {"a b/c+d%20.bin": len(DATA), "empty": 0}
    assert store.read("a b/c+d%20.bin", 7, PART) == DATA[7 : 7 + PART]
    assert store.get("empty") == b""
    folder = store.child("a b")
    assert (list(folder.files()), folder.side, folder.child("..").url) == (["c+d%20.bin"], "target", store.url)
    store.delete("empty")
    store.delete("empty")
    assert list(store.files()) == ["a b/c+d%20.bin"]


def test_parts_join_in_order_and_finishing_twice_is_harmless(store):
    upload, tags = write_parts(store, "deep/file")
    store.finish("deep/file", upload, tags)
    store.finish("deep/file", upload, tags)
    store.abort("deep/file", upload)
    assert store.get("deep/file") == DATA
    assert list(store.files()) == ["deep/file"]
    assert store.open_uploads("deep/file") == []


def test_an_aborted_upload_leaves_nothing_and_cannot_be_finished(store):
    upload, tags = write_parts(store, "file", data=DATA[:1000])
    assert (store.open_uploads("file"), store.open_uploads("fil"), store.files()) == ([upload], [], {})
    store.abort("file", upload)
    assert (store.open_uploads("file"), store.files()) == ([], {})
    with pytest.raises(UploadGoneError):
        store.finish("file", upload, tags)


def test_a_pinned_file_that_changes_or_goes_is_refused(store):
    store.put("file", b"before")
    version = store.files()["file"].version
    assert store.read("file", 1, 3, version) == b"efo"
    time.sleep(0.02)  # a disk's clock ticks slowly
    store.put("file", b"after!")
    with pytest.raises(InputError, match="changed while"):
        store.read("file", 1, 3, version)
    store.delete("file")
    with pytest.raises(InputError, match="changed while"):
        store.read("file", 1, 3, version)


def test_a_read_past_the_end_is_refused(store):
    store.put("file", b"12345")
    with pytest.raises(InputError, match="cut short at byte 5"):
        store.read("file", 2, 10)


def test_one_of_many_racing_creators_wins(store):
    with ThreadPoolExecutor(6) as threads:
        won = list(threads.map(lambda n: store.create("claim", bytes([n])), range(6)))
    assert won.count(True) == 1
    assert store.get("claim") == bytes([won.index(True)])


def test_a_damaged_part_is_not_streamed_into_the_file():
    store = open_store("memory://bucket/damaged")
    upload, tags = write_parts(store, "file", size=10, data=DATA[:30])
    store.write_part("file", upload, 2, 10, memoryview(bytes(10)))
    with pytest.raises(UploadGoneError):
        store.finish("file", upload, tags)
    assert store.files() == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gcs", "azure"])
def test_a_missing_bucket_is_named_and_not_created(kind, request):
    url, options = request.getfixturevalue(kind)
    store = open_store(f"{url}-absent/out", options)
    store.side = "target"
    for _ in range(2):
        with pytest.raises(StorageError, match=f"Cannot write the target {url}-absent/out/file"):
            store.put("file", b"x")
