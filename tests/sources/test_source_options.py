"""An option for reading a source is used or refused, and never ignored."""

import pytest

import reshard
from tests.support import golden, tiny


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("option", ["adapter", "like"])
def test_a_plan_from_a_config_looks_for_what_it_is_given(llama, tmp_path, option):
    with pytest.raises(reshard.InputError, match="nowhere"):
        reshard.plan(llama / "config.json", "hf", **{option: tmp_path / "nowhere"})


def test_a_plan_from_a_config_takes_the_types_of_like(llama, tmp_path):
    reshard.convert(llama, tmp_path / "like", "hf", dtype="fp32")
    plans = [
        reshard.plan(source, "hf", like=tmp_path / "like", dtype="like") for source in (llama / "config.json", llama)
    ]
    assert plans[0].write_bytes == plans[1].write_bytes > 1.5 * reshard.plan(llama, "hf").write_bytes
    with pytest.raises(reshard.InputError, match="config of --like is not this checkpoint's"):
        reshard.plan(llama / "config.json", "hf", like=tiny.save(tmp_path / "other", "llama", num_hidden_layers=1))


@pytest.mark.parametrize("to", ["hf", "peft"])
def test_a_plan_from_a_config_counts_the_adapter(tmp_path, to):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    plans = [reshard.plan(folder / source, to, adapter=folder / "peft") for source in ("hf/config.json", "hf")]
    assert plans[0].source_bytes == plans[1].source_bytes != reshard.plan(folder / "hf", "hf").source_bytes


@pytest.mark.parametrize(
    ("source", "option", "value"),
    [("", "iteration", 3), ("", "drop_dummy_heads", True), ("config.json", "drop_dummy_heads", True)],
)
def test_one_that_does_not_apply_is_refused(llama, source, option, value):
    with pytest.raises(reshard.InputError, match=f"--{option.replace('_', '-')}"):
        reshard.plan(llama / source, "hf", **{option: value})


@pytest.mark.parametrize("compare", [reshard.verify, reshard.diff])
@pytest.mark.parametrize("option", ["iteration", "drop_dummy_heads", "like"])
def test_one_that_applies_to_neither_side_is_refused(llama, tmp_path, compare, option):
    values = {"iteration": 3, "drop_dummy_heads": True, "like": tiny.save(tmp_path, "llama", num_hidden_layers=1)}
    with pytest.raises(reshard.InputError, match=f"--{option.replace('_', '-')}"):
        compare(llama, llama, **{option: values[option]})


def test_an_iteration_may_be_either_sides(llama, tmp_path):
    run = tmp_path / "run"
    reshard.convert(llama, run, "megatron")
    reshard.convert(tiny.save(tmp_path / "later", "llama", seed=1), tmp_path / "next", "megatron")
    (tmp_path / "next/iter_0000001").rename(run / "iter_0000002")
    for pair in ((run, tmp_path / "later"), (tmp_path / "later", run)):
        assert reshard.verify(*pair, iteration=2).ok
        assert not reshard.verify(*pair, iteration=1).ok


def test_dummy_heads_may_be_either_sides(tmp_path):
    folder = golden.unpack("internvit_25heads", tmp_path)
    reshard.convert(folder / "megatron_tp8", tmp_path / "out", "hf")
    for pair in ((folder / "megatron_tp8", tmp_path / "out"), (tmp_path / "out", folder / "megatron_tp8")):
        assert reshard.verify(*pair, drop_dummy_heads=True).ok
