"""A difference stops a job before a byte moves, unless it is accepted by its name."""

import json
import shlex

import pytest

import reshard
from tests.support import runs, tiny, weights
from tests.support.command_line import run


@pytest.fixture
def gelu(tmp_path):
    """Megatron would compute it otherwise in two ways."""
    return weights.edit_config(tiny.save(tmp_path / "hf", "llama"), hidden_act="gelu", is_causal=False)


BOTH = ["--accept", "hidden_act", "--accept", "is_causal"]


def test_convert_average_and_args_refuse_with_every_name(gelu, tmp_path):
    out = tmp_path / "out"
    for words in (("convert", gelu, out, "--to", "megatron"), ("average", gelu, gelu, out, "--to", "megatron")):
        status, _, error = run(*words)
        assert status == 2 and "uses SiLU" in error and shlex.join(BOTH) in error
        assert not out.exists()
    assert run("args", gelu)[0] == 2


def test_one_name_does_not_accept_another(gelu, tmp_path):
    for name in ("hidden_act", "all", "*"):
        with pytest.raises(reshard.InputError, match="--accept is_causal"):
            reshard.convert(gelu, tmp_path / "out", "megatron", accept=name)


def test_a_name_that_the_job_does_not_have_is_refused(gelu, tmp_path):
    with pytest.raises(reshard.InputError, match="no difference named 'all'"):
        reshard.convert(gelu, tmp_path / "out", "hf", accept="all")
    with pytest.raises(reshard.InputError, match="only these: hidden_act, is_causal"):
        reshard.plan(gelu, "megatron", accept=["hiden_act"])
    assert reshard.convert(gelu, tmp_path / "out", "hf", accept="zeros").accepted == []


def test_plan_lists_them_beside_the_costs(gelu):
    result = reshard.plan(gelu, "megatron", accept="is-causal")
    assert {row["name"]: row["accepted"] for row in result.differences} == {"hidden_act": False, "is_causal": True}
    assert result.accepted == ["is_causal"] and result.write_bytes
    status, text, _ = run("plan", gelu / "config.json", "--to", "megatron")
    assert status == 0 and "without --accept hidden_act" in text and "times the weights" in text


def test_what_was_accepted_is_recorded_and_honoured(gelu, tmp_path):
    out = tmp_path / "out"
    status, text, _ = run("convert", gelu, out, "--to", "megatron", *BOTH, "--json")
    names = ["hidden_act", "is_causal"]
    assert status == 0 and json.loads(text)["accepted"] == names
    assert weights.config(out, "reshard.json")["accepted"] == names
    assert reshard.args(out).accepted == reshard.args(runs.iteration(out)).accepted == names
    assert reshard.convert(out, tmp_path / "tp2", "megatron", tp=2).accepted == names
    with pytest.raises(reshard.InputError, match="hidden_act is 'relu'"):
        reshard.convert(out, tmp_path / "relu", "megatron", set={"hidden_act": "relu"})
    for source in (out, tmp_path / "tp2"):
        reshard.convert(source, source.with_suffix(".back"), "hf")
        weights.assert_same(source.with_suffix(".back"), gelu)


def test_weights_that_a_run_trained_otherwise_reshard_freely_but_do_not_export(gelu, tmp_path):
    out = tmp_path / "out"
    reshard.convert(gelu, out, "megatron", accept=["hidden_act", "is_causal"])
    runs.edit_args(out, carried=True, seq_length=16)
    runs.iteration(out).rename(out / "iter_0000200")  # reshard.json stays beside it, as when a run goes on there
    (out / "latest_checkpointed_iteration.txt").write_text("200")
    assert reshard.convert(out, tmp_path / "tp2", "megatron", tp=2).accepted == []
    for source in (out, tmp_path / "tp2"):
        with pytest.raises(reshard.InputError, match=r"did not compute the model of their config.*--accept hidden_act"):
            reshard.convert(source, tmp_path / "back", "hf")


def test_a_warning_comes_once_and_before_the_work(tmp_path):
    source = weights.edit_config(tiny.save(tmp_path / "hf", "llama"), novel=1)
    status, _, log = run("convert", source, tmp_path / "out", "--to", "megatron")
    assert status == 0 and log.count("'novel'") == 1 and log.index("'novel'") < log.index("Converting")


def test_a_name_from_a_checkpoint_is_quoted_for_the_shell(tmp_path):
    reshard.convert(tiny.save(tmp_path / "hf", "llama"), tmp_path / "run", "megatron")
    runs.edit_args(tmp_path / "run", carried=True, **{"x; rm -r $HOME": 1})
    with pytest.raises(reshard.InputError, match=r"--accept 'x; rm -r \$HOME' to go on"):
        reshard.convert(tmp_path / "run", tmp_path / "out", "hf")


@pytest.mark.parametrize(
    "words",
    [
        "--to hf --key-scheme per-layer",
        "--to megatron-legacy --key-scheme stacked",
        "--to megatron-legacy --max-shard-size 5GB",
        "--to nanotron --max-shard-size 1GB",
        "--to megatron --mtp-module transformer_layer",
        "--to hf --rope-interleaved false",
        "--to hf --prompt hello",
        "--to hf --device cpu",
        "--to hf --verify-dtype bf16",
    ],
)
def test_an_option_that_does_not_apply_is_refused(words, gelu, tmp_path):
    status, _, error = run("convert", gelu, tmp_path / "out", *words.split())
    assert status == 2 and f"{words.split()[2]} is for" in error
