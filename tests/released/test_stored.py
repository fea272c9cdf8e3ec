"""What the release left in a target opens whole, and the same command accepts or finishes it."""

import pytest

import reshard
from tests.released import cases

SOURCE, TARGET = cases.CWD / "source", cases.CWD / "out"
pytestmark = pytest.mark.skipif(not cases.CWD.exists(), reason="the records name their source through /proc")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fresh(options):
    reshard.convert(SOURCE, "fresh", **options)
    return cases.hashes("fresh")


@pytest.mark.parametrize("name", cases.FINISHED)
def test_a_released_output_opens_and_is_accepted(name, tmp_path):
    cases.unpack(name, tmp_path)
    assert reshard.inspect(TARGET).complete
    assert reshard.verify(SOURCE, TARGET).ok
    result = reshard.convert(SOURCE, TARGET, **cases.FINISHED[name])
    assert (result.write_bytes, result.verify["ok"]) == (0, True)
    assert cases.hashes(TARGET) == fresh(cases.FINISHED[name])


@pytest.mark.parametrize("name", cases.INTERRUPTED)
def test_a_released_journal_is_finished(name, tmp_path):
    cases.unpack(name, tmp_path)
    assert reshard.convert(SOURCE, TARGET, **cases.INTERRUPTED[name]).resumed_bytes > 1 << 20
    assert cases.hashes(TARGET) == fresh(cases.INTERRUPTED[name])


@pytest.mark.parametrize("name", cases.INTERRUPTED)
def test_a_released_journal_is_cleaned(name, tmp_path):
    cases.unpack(name, tmp_path)
    reshard.clean(TARGET)
    assert cases.hashes(TARGET) == {}
