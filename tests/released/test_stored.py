"""What each release left in a target opens whole, and the same command accepts or finishes it."""

import json

import pytest

import reshard
from tests.released import cases
from tests.run.changes import FAILED

SOURCE, TARGET = cases.CWD / "source", cases.CWD / "out"
pytestmark = pytest.mark.skipif(not cases.CWD.exists(), reason="the records name their source through /proc")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=cases.ARCHIVES)
def unpack(request, tmp_path):
    return lambda name: cases.unpack(request.param, name, tmp_path)


def fresh(options):
    reshard.convert(SOURCE, "fresh", **options)
    return cases.hashes("fresh")


@pytest.mark.parametrize("name", cases.FINISHED)
def test_a_released_output_opens_and_is_accepted(name, unpack):
    unpack(name)
    assert reshard.inspect(TARGET).complete
    assert reshard.verify(SOURCE, TARGET).ok
    result = reshard.convert(SOURCE, TARGET, **cases.FINISHED[name])
    assert (result.write_bytes, result.verify["ok"]) == (0, True)
    assert cases.hashes(TARGET) == fresh(cases.FINISHED[name])


@pytest.mark.parametrize("name", cases.INTERRUPTED)
def test_a_released_journal_is_finished(name, unpack):
    unpack(name)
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
def test_released_bytes_that_the_source_does_not_give_are_made_again(name, verify, unpack):
    unpack(name)
    options = (cases.FINISHED | cases.INTERRUPTED)[name] | {"verify": verify}
    change_a_weight_unseen()
    result = reshard.convert(SOURCE, TARGET, **options)
    assert cases.hashes(TARGET) == fresh(options)
    assert result.write_bytes > 0
    assert result.resumed_bytes > 0 or name in ("megatron", "megatron-legacy", "moving-unchecked")  # nothing is intact
    assert any("brought up to date" in warning for warning in result.warnings) == (name in cases.FINISHED)


def test_a_released_output_whose_weights_have_changed_since_fails_and_stays(unpack):
    unpack("hf")
    with max(TARGET.glob("*.safetensors")).open("r+b") as file:
        file.seek(-64, 2)
        file.write(bytes(64))
    before = cases.hashes(TARGET)
    with pytest.raises(reshard.MismatchError, match="are lost"):
        reshard.convert(SOURCE, TARGET, **cases.FINISHED["hf"])
    with pytest.raises(reshard.InputError, match="--accept changed_weights"):
        reshard.convert(SOURCE, TARGET, "megatron", overwrite=True)
    assert cases.hashes(TARGET) == before
    assert reshard.convert(SOURCE, TARGET, "megatron", overwrite=True, accept=["changed_weights"]).verify["ok"]


@pytest.mark.parametrize("name", cases.FINISHED)
def test_a_released_output_that_nobody_has_changed_needs_only_overwrite(name, unpack):
    unpack(name)
    assert reshard.convert(SOURCE, TARGET, "hf", dtype="fp32", overwrite=True).accepted == []


@pytest.mark.parametrize("name", cases.FINISHED)
@pytest.mark.parametrize("change", ["edited", "added", "removed"])
def test_a_released_output_is_not_replaced_for_a_side_file(change, name, unpack):
    unpack(name)
    if change == "removed":
        (SOURCE / "generation_config.json").unlink()
    else:
        (SOURCE / ("generation_config.json" if change == "edited" else "vocab.json")).write_text("{}")
    before = cases.hashes(TARGET)
    with pytest.raises(reshard.InputError, match=r"a side file has changed.*--overwrite"):
        reshard.convert(SOURCE, TARGET, **cases.FINISHED[name])
    assert cases.hashes(TARGET) == before


@pytest.mark.parametrize("name", cases.FINISHED)
def test_a_forward_check_that_failed_in_a_release_outlasts_overwrite(name, unpack):
    unpack(name)
    record = json.loads((TARGET / "reshard.json").read_text())
    record["verify"] |= {"level": "forward", "ok": False, "forward": FAILED}
    (TARGET / "reshard.json").write_text(json.dumps(record))
    with pytest.raises(reshard.InputError, match=r"Planted\. Give --accept failed_forward_check"):
        reshard.convert(SOURCE, TARGET, **cases.FINISHED[name], overwrite=True)


def test_a_rerun_takes_the_locations_out_of_a_released_record(unpack):
    unpack("hf")
    assert str(SOURCE) in (TARGET / "reshard.json").read_text()
    reshard.convert(SOURCE, TARGET, **cases.FINISHED["hf"])
    assert str(cases.CWD) not in (TARGET / "reshard.json").read_text()


def test_a_released_output_is_still_refused_to_another_command(unpack):
    unpack("megatron")
    with pytest.raises(reshard.InputError, match="--tp has changed from 2 to 4"):
        reshard.convert(SOURCE, TARGET, **cases.FINISHED["megatron"] | {"tp": 4})


@pytest.mark.parametrize("name", cases.INTERRUPTED)
def test_a_released_journal_is_cleaned(name, unpack):
    unpack(name)
    reshard.clean(TARGET)
    assert cases.hashes(TARGET) == {}
