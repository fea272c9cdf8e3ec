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


def change_a_weight_unseen():
    """Stands for whatever a released record does not hold, such as an adapter's alpha or a corrected table."""
    with (SOURCE / "model.safetensors").open("r+b") as file:
        for place in ((20000, 0), (-64, 2)):
            file.seek(*place)
            file.write(bytes(64))
    cases.dated(SOURCE)


@pytest.mark.parametrize("verify", ["bytes", "none"])
@pytest.mark.parametrize("name", [*cases.FINISHED, *cases.INTERRUPTED])
def test_released_bytes_that_the_source_does_not_give_are_made_again(name, verify, tmp_path):
    cases.unpack(name, tmp_path)
    options = (cases.FINISHED | cases.INTERRUPTED)[name] | {"verify": verify}
    change_a_weight_unseen()
    result = reshard.convert(SOURCE, TARGET, **options)
    assert cases.hashes(TARGET) == fresh(options)
    assert result.write_bytes > 0
    assert result.resumed_bytes > 0 or name in ("megatron", "megatron-legacy", "moving-unchecked")  # nothing is intact
    assert any("brought up to date" in warning for warning in result.warnings) == (name in cases.FINISHED)


def test_a_released_output_whose_weights_have_changed_since_fails_and_stays(tmp_path):
    cases.unpack("hf", tmp_path)
    with max(TARGET.glob("*.safetensors")).open("r+b") as file:
        file.seek(-64, 2)
        file.write(bytes(64))
    before = cases.hashes(TARGET)
    with pytest.raises(reshard.MismatchError):
        reshard.convert(SOURCE, TARGET, **cases.FINISHED["hf"])
    assert cases.hashes(TARGET) == before


def test_a_released_output_is_still_refused_to_another_command(tmp_path):
    cases.unpack("megatron", tmp_path)
    with pytest.raises(reshard.InputError, match="--tp has changed from 2 to 4"):
        reshard.convert(SOURCE, TARGET, **cases.FINISHED["megatron"] | {"tp": 4})


@pytest.mark.parametrize("name", cases.INTERRUPTED)
def test_a_released_journal_is_cleaned(name, tmp_path):
    cases.unpack(name, tmp_path)
    reshard.clean(TARGET)
    assert cases.hashes(TARGET) == {}
