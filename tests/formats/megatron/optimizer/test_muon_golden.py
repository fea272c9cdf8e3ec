"""Megatron-LM's own save of a Qwen3-MoE at EP 2 under dist_muon: what is kept, said and refused."""

import re

import pytest
import torch

import reshard
from reshard.formats.megatron.optimizer import state_keys
from reshard.run.checks import readback
from tests.formats.megatron.optimizer import saved
from tests.formats.megatron.optimizer.test_goldens import refused
from tests.support import golden, weights
from tests.support.trials import digests

MOMENTUM = "optimizer.state.momentum_buffer."
QKV = "decoder.layers.self_attention.linear_qkv.weight"


@pytest.fixture
def muon(tmp_path):
    return golden.unpack("field/muon", tmp_path) / "ckpt"


def _set(run, **settings):
    config = saved.folder(run) / "run_config.yaml"
    text = config.read_text()
    for name, value in settings.items():
        text, count = re.subn(rf"(?m)^( +{name}): .*", rf"\1: {value}", text)
        assert count
    config.write_text(text)


def _notes(run, **layout):
    return " ".join(reshard.args(run, **layout).warnings)


def test_each_matrix_keeps_its_momentum_and_the_rest_adams_state(muon, tmp_path):
    saved.convert(muon, tmp_path / "out", tp=2)
    ours, theirs = saved.tensors(tmp_path / "out"), saved.tensors(muon)
    by_name = {key.removeprefix("chained_0."): value for key, value in theirs.items() if key.startswith("chained_0.")}
    assert len(by_name) == 10
    assert all(value.any() and torch.equal(ours[key], value) for key, value in by_name.items())
    assert "optimizer.state.exp_avg_sq.output_layer.weight" in ours
    assert f"optimizer.state.exp_avg.{QKV}" not in ours
    assert reshard.verify(muon, tmp_path / "out", optimizer="keep", executor="local").ok


def test_a_changed_momentum_fails_verify(muon, tmp_path):
    saved.convert(muon, tmp_path / "out")
    saved.edit_chunk(muon, (f"chained_0.{MOMENTUM}", QKV), (0, 0, 0), lambda momentum: -momentum)
    assert not reshard.verify(muon, tmp_path / "out", executor="local").ok


def test_a_momentum_that_is_not_written_fails_the_read_back(muon, tmp_path, monkeypatch):
    of = state_keys.StateKeys.of

    def as_lions(keys, weight):
        return {role: prefix.replace("momentum_buffer", "exp_avg") for role, prefix in of(keys, weight).items()}

    monkeypatch.setattr(state_keys.StateKeys, "of", as_lions)
    with pytest.raises(reshard.MismatchError):
        saved.convert(muon, tmp_path / "out")


def test_a_stopped_conversion_goes_on_from_what_it_wrote(muon, tmp_path, monkeypatch):
    def stop(*args, **kwargs):
        raise reshard.StorageError("Stopped.")

    saved.convert(muon, tmp_path / "whole", tp=2)
    with monkeypatch.context() as patch, pytest.raises(reshard.StorageError, match="Stopped"):
        patch.setattr(readback, "read_back", stop)
        saved.convert(muon, tmp_path / "out", tp=2)
    assert saved.convert(muon, tmp_path / "out", tp=2).resumed_bytes > 0
    assert digests(tmp_path / "out") == digests(tmp_path / "whole")


def test_its_masters_can_be_the_model(muon, tmp_path):
    saved.convert(muon, tmp_path / "out", "hf", from_master=True, dtype="fp32")
    master = saved.tensors(muon)["chained_0.optimizer.state.param.decoder.layers.self_attention.linear_proj.weight"]
    assert torch.equal(weights.load(tmp_path / "out")["model.layers.0.self_attn.o_proj.weight"], master[0])


def test_the_commands_name_the_optimizer(muon, tmp_path):
    assert reshard.inspect(muon).optimizer["name"] == "Muon with Adam"
    saved.convert(muon, tmp_path / "out", tp=2)
    for run, kind in ((muon, "dp_reshardable"), (tmp_path / "out", "fully_reshardable")):
        assert "--optimizer muon" in reshard.args(run).command
        assert "--use-distributed-optimizer" in reshard.args(run).flags
        assert f"These flags resume the optimizer (Muon with Adam, with {kind} state)" in _notes(run)
    assert "--no-load-optim" in reshard.args(muon, ep=1).flags
    assert "cannot load this dp_reshardable state of Muon with Adam" in _notes(muon, ep=1)


def test_the_flags_have_the_settings_that_no_group_holds(muon, tmp_path):
    _set(muon, muon_split_qkv="false", muon_num_ns_steps=7, muon_tp_mode="blockwise")
    result = saved.convert(muon, tmp_path / "out", tp=2)
    assert any("Muon's step depends on TP" in note for note in result.warnings)
    for words in ("--muon-no-split-qkv", "--muon-num-ns-steps 7", "--muon-tp-mode blockwise"):
        assert words in reshard.args(tmp_path / "out").command


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer": "soap"}, "The run's optimizer is soap"),
        ({"optimizer": "sgd"}, "The run's optimizer is sgd"),
        ({"optimizer": "adam-mini"}, "The run's optimizer is adam-mini"),
        ({"optimizer": "my own"}, "The run's optimizer is unknown"),
        ({"optimizer": "lion"}, "no distributed run of Lion"),
        ({"moe_single_grouped_weight": "true"}, "experts were held as one weight"),
        ({"optimizer": "adam"}, "momentum_buffer for .*, which is not Adam's state"),
        ({"muon_scalar_optimizer": "lion"}, "which is not Lion's state"),
        ({"muon_scalar_optimizer": "sgd"}, "muon_scalar_optimizer is sgd"),
        ({"muon_num_ns_steps": "[5]"}, r"muon_num_ns_steps is \[5\]"),
        ({"use_precision_aware_optimizer": "true"}, "Muon with Adam, and reshard reads precision-aware"),
        ({"use_layer_wise_distributed_optimizer": "false"}, "not chained as megatron-core 0.21"),
    ],
    ids=str,
)
def test_state_that_is_not_what_the_settings_say_is_refused_and_never_promised(settings, words, muon, tmp_path):
    _set(muon, **settings)
    refused(muon, tmp_path, words)
    assert "flags resume" not in _notes(muon)
    assert re.search(words, _notes(muon))
    saved.convert(muon, tmp_path / "weights", optimizer="drop")


def test_a_lost_momentum_is_not_taken_for_a_frozen_weight(muon, tmp_path):
    saved.edit_index(muon, lambda entries: entries.pop(f"chained_0.{MOMENTUM}{QKV}"))
    refused(muon, tmp_path, "holds master for layers.0.attn")


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_type_in_which_the_job_would_not_resume_is_refused(dtype, muon, tmp_path):
    refused(muon, tmp_path, f"A job in {dtype} cannot resume this run of Muon", dtype=dtype)
