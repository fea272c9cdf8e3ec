"""How many requests a job in a bucket makes one after another."""

import pickle

import pytest

import reshard
from reshard.sources.detect import open_checkpoint
from reshard.storage import open_store, open_writer
from reshard.storage.parallel import overlapped
from tests.run.changes import SMALL
from tests.support import plain_model
from tests.support.round_trips import described, round_trips

pytestmark = pytest.mark.slow


def test_requests_that_overlap_are_one_round_trip(bucket, proxy):
    store = open_writer(bucket.url, proxy.options)
    with round_trips(proxy) as trips:
        overlapped(store.get, "abcde")
        store.get("f")
        store.get("g")
    assert [len(trip) for trip in trips] == [5, 1, 1]


def test_the_smallest_job_between_buckets(bucket, proxy, tmp_path):
    source = bucket.upload(plain_model.save(tmp_path, **SMALL), "in")
    with round_trips(proxy) as trips:
        reshard.convert(source, f"{bucket.url}/out", "hf", src_options=proxy.options, dst_options=proxy.options)
    assert len(trips) <= 20, described(trips)


def test_a_side_file_that_was_read_ahead_is_fetched_once_and_goes_to_no_worker(bucket, proxy, tmp_path):
    store = open_store(bucket.upload(plain_model.save(tmp_path, **SMALL), "in"), proxy.options)
    side_files = open_checkpoint(store).model.side_files
    assert side_files["tokenizer.json"] == b"{}"
    assert [request.key for request in proxy.requests].count("in/tokenizer.json") == 1
    assert store.heads
    assert not pickle.loads(pickle.dumps(store)).heads
    assert not store.child("folder").heads


def test_one_worker_keeps_three_uploads_going_at_no_more_memory(bucket, proxy, tmp_path):
    source = plain_model.save(tmp_path, layers=12)  # 82 MB, in units of 16 MiB
    options = {"to": "hf", "memory_per_worker": "128MiB", "verify": "none"}
    with round_trips(proxy) as trips:
        reshard.convert(source, f"{bucket.url}/out", workers=1, dst_options=proxy.options, **options)
    uploads = [[request for request in trip if "partNumber" in request.query] for trip in trips]
    assert max(map(len, uploads)) == 3, described(trips)
    assert reshard.plan(source, **options).peak_worker_bytes <= 128 << 20


def test_a_long_read_goes_in_halves_at_once_as_the_plan_counts_it(bucket, proxy, tmp_path):
    source = bucket.upload(plain_model.save(tmp_path / "in"), "in")  # 28 MB, which is one batch
    options = {"to": "hf", "src_options": proxy.options}
    with round_trips(proxy) as trips:
        done = reshard.convert(source, tmp_path / "out", **options)
    assert [request.key for request in trips[-2]] == ["in/model.safetensors"] * 2, described(trips)
    assert reshard.plan(source, **options).requests == done.requests
    assert reshard.verify(tmp_path / "in", tmp_path / "out").ok
