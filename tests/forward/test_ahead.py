"""Fetching ahead: joined ranges, a fixed budget, and the same bytes as the store's."""

import pytest

from reshard.errors import InputError
from reshard.forward.rank import ahead
from reshard.forward.rank.ahead import Extent, ReadAhead
from reshard.storage.local import LocalStore

DATA = bytes(range(251)) * 400


class Counted(LocalStore):
    remote = True

    def __init__(self, folder):
        super().__init__(str(folder))
        self.reads = []

    def read_into(self, path, offset, buffer, version=None):
        self.reads.append((offset, offset + len(buffer)))
        super().read_into(path, offset, buffer, version)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    return Counted(tmp_path)


def load(*spans):
    return tuple(Extent("file", start, stop, None) for start, stop in spans)


def test_neighbours_are_joined_and_long_ranges_are_cut(store, monkeypatch):
    monkeypatch.setattr(ahead, "REQUEST_BYTES", 30_000)
    reader = ReadAhead(store)
    with reader.serving(load((20_000, 60_000), (300, 500), (0, 100))):
        for start, stop in ((0, 100), (300, 500), (39_000, 41_000), (59_990, 60_010)):
            assert reader.read("file", start, stop - start) == DATA[start:stop]
    assert sorted(store.reads) == [(0, 500), (20_000, 40_000), (40_000, 60_000), (60_000, 60_010)]


def test_no_more_than_the_budget_is_fetched_before_it_is_needed(store, monkeypatch):
    monkeypatch.setattr(ahead, "AHEAD_BYTES", 20_000)
    loads = [load((start, start + 10_000)) for start in range(0, 100_000, 10_000)]
    planned = []
    reader = ReadAhead(store)
    reader.plan(planned.append(extents) or extents for extents in loads)
    for number, extents in enumerate(loads):
        assert len(planned) == min(number + 2, len(loads))
        with reader.serving(extents):
            assert reader.read("file", extents[0].start, 10_000) == DATA[extents[0].start : extents[0].stop]
    assert len(store.reads) == len(loads)


def test_a_failed_request_is_raised_where_its_bytes_are_needed(store):
    reader = ReadAhead(store)
    beyond = load((len(DATA) - 10, len(DATA) + 10))
    reader.plan([beyond])
    with pytest.raises(InputError, match="cut short"), reader.serving(beyond):
        reader.read("file", len(DATA) - 10, 5)
