"""How many requests a job in a bucket makes one after another."""

import pytest

from reshard.storage import open_writer
from reshard.storage.parallel import overlapped
from tests.support.round_trips import round_trips

pytestmark = pytest.mark.slow


def test_requests_that_overlap_are_one_round_trip(bucket, proxy):
    store = open_writer(bucket.url, proxy.options)
    with round_trips(proxy) as trips:
        overlapped(store.get, "abcde")
        store.get("f")
        store.get("g")
    assert [len(trip) for trip in trips] == [5, 1, 1]
