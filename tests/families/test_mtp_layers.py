"""The MTP layers of MiMo, EXAONE and Qwen4. tests/formats/megatron/test_peers.py holds them to the peers' saves."""

import re
import shutil
from unittest import mock

import pytest
import torch

import reshard
from reshard.errors import InputError
from reshard.families.family import NoFamilyError
from reshard.gaps import GapError
from tests.support import peers, weights

EXAONE, MIMO, QWEN4, QWEN4_MOE = peers.WITH_MTP
FULL_EXAONE = "mtp/bridge_exaone_moe_full"


def twin(name, folder):
    return peers.unpack(name, folder) / "hf"


def to_megatron(name, source, target, **options):
    reshard.convert(
        source, target, "megatron", loader=peers.loader(name), accept=peers.TO_MEGATRON.get(name, []), **options
    )
    return target


def mtp_settings(folder):
    config = weights.config(folder)
    return {key: str(value) for key, value in config.get("text_config", config).items() if re.search("mtp|nextn", key)}


def without_mtp(folder):
    return {key: tensor for key, tensor in weights.load(folder).items() if "mtp." not in key}


@pytest.mark.parametrize("name", peers.WITH_MTP)
def test_what_release_0_2_wrote_with_mtp_drop_still_exports(name, tmp_path):
    """It left the config as it was, so that the config counts a layer that the checkpoint lacks."""
    source = twin(name, tmp_path)
    run = to_megatron(name, source, tmp_path / "run", mtp="drop", tp=2, pp=2)
    shutil.copy(source / "config.json", next(run.glob("iter_*/huggingface")))
    reshard.convert(run, tmp_path / "out", "hf")
    peers.assert_same_values(tmp_path / "out", without_mtp(source))
    assert reshard.inspect(tmp_path / "out").mtp_layers == 0


@pytest.mark.parametrize("name", peers.WITH_MTP)
def test_what_release_0_2_wrote_by_its_keys_still_verifies(name, tmp_path):
    """It knew no such model with its MTP layers, so its record names each tensor by its key."""
    with mock.patch("reshard.formats.hf.read.described", side_effect=NoFamilyError("It has no family.")):
        reshard.convert(twin(name, tmp_path), tmp_path / "out", "hf")
    assert reshard.verify(tmp_path / "out").ok

    file = tmp_path / "out/model.safetensors"
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)
    assert [finding["kind"] for finding in reshard.verify(tmp_path / "out").findings] == ["values"]


@pytest.mark.parametrize("name", peers.WITH_MTP)
def test_a_dropped_layer_is_filled_in_again(name, tmp_path):
    source = twin(name, tmp_path)
    run = to_megatron(name, source, tmp_path / "run", mtp="drop")
    for number, like in enumerate((None, source)):
        out = tmp_path / f"out{number}"
        reshard.convert(run, out, "hf", fill_from=source, like=like)
        peers.assert_same_values(out, source)
        assert mtp_settings(source).items() <= mtp_settings(out).items()


def test_a_dropped_layer_leaves_bridge_none_to_build(tmp_path):
    source = weights.edit_config(twin(EXAONE, tmp_path), mtp_num_speculative_steps=4)
    reshard.convert(source, tmp_path / "out", "hf", mtp="drop")
    config = weights.config(tmp_path / "out")
    assert (config["num_nextn_predict_layers"], config["mtp_num_speculative_steps"]) == (0, 0)
    assert config["mtp_layer_types"] is None


def test_a_run_that_built_no_mtp_layer_takes_the_bases_attention_with_it(tmp_path):
    base = twin(EXAONE, tmp_path)
    run = peers.unpack("bridge_exaone_moe", tmp_path)
    for number, like in enumerate((None, base)):
        reshard.convert(run / "hf", tmp_path / f"out{number}", "hf", fill_from=base, like=like)
        config = weights.config(tmp_path / f"out{number}")
        assert (config["mtp_layer_types"], config["mtp_sliding_windows"]) == (["sliding_attention"], [7])


@pytest.mark.parametrize(("name", "kept"), [(EXAONE, 0), (MIMO, 1), (QWEN4, 0)])
def test_layers_keeps_the_mtp_layers_that_it_names(name, kept, tmp_path):
    source = twin(name, tmp_path)
    layers = reshard.inspect(source).layers
    reshard.convert(source, tmp_path / "out", "hf", layers=list(range(layers + kept)))
    assert reshard.inspect(tmp_path / "out").mtp_layers == kept
    wanted = without_mtp(source)
    if kept:
        wanted |= {key: tensor for key, tensor in weights.load(source).items() if "mtp.layers.0." in key}
    peers.assert_same_values(tmp_path / "out", wanted)


def test_a_config_made_from_bridges_save_has_the_mtp_layers_window(tmp_path):
    reshard.convert(peers.unpack(EXAONE, tmp_path) / "torch_dist", tmp_path / "out", "hf")
    config = weights.config(tmp_path / "out")
    assert config["num_nextn_predict_layers"] == 1
    assert (config["mtp_layer_types"], config["mtp_sliding_windows"]) == (["sliding_attention"], [7])


def test_a_config_with_another_window_than_the_runs_is_refused(tmp_path):
    saved = peers.unpack(EXAONE, tmp_path)
    like = weights.edit_config(saved / "hf", mtp_sliding_windows=[9])
    with pytest.raises(InputError, match="mtp_sliding_windows is 9 in the config but 7 in the checkpoint"):
        reshard.plan(saved / "torch_dist", to="hf", like=like)


@pytest.mark.parametrize("widths", [None, [0], [-1], ["7"], 7])
def test_a_sliding_mtp_layer_needs_a_width(widths, tmp_path):
    with pytest.raises(InputError, match=r"config\.json"):
        reshard.plan(weights.edit_config(twin(EXAONE, tmp_path), mtp_sliding_windows=widths), to="hf")


@pytest.mark.parametrize(
    "changes", [{}, {"mtp_layer_types": None, "mtp_sliding_windows": None}], ids=["full", "unsaid"]
)
def test_bridge_has_no_rope_in_a_full_mtp_layer(changes, tmp_path):
    source = weights.edit_config(twin(FULL_EXAONE, tmp_path), **changes)
    with pytest.raises(GapError, match=r"without RoPE.*--accept mtp_attention"):
        reshard.convert(source, tmp_path / "run", "megatron")
    assert reshard.plan(source, to="megatron", mtp="drop").differences == []

    reshard.convert(source, tmp_path / "run", "megatron", accept="mtp_attention")
    reshard.convert(tmp_path / "run", tmp_path / "out", "hf")  # nothing has trained it
    assert weights.config(tmp_path / "out") == weights.config(source)


def test_a_full_mtp_layer_that_bridge_saved_is_a_difference_on_the_way_back(tmp_path):
    saved = peers.unpack(FULL_EXAONE, tmp_path)
    with pytest.raises(GapError, match="--accept mtp_attention"):
        reshard.convert(saved / "torch_dist", tmp_path / "out", "hf")
    assert reshard.plan(saved / "torch_dist", to="hf", mtp="drop").differences == []
    assert reshard.plan(saved / "torch_dist", to="megatron", tp=1).differences == []

    reshard.convert(saved / "torch_dist", tmp_path / "out", "hf", accept="mtp_attention")
    peers.assert_same_values(tmp_path / "out", saved / "hf")
    assert weights.config(tmp_path / "out")["mtp_layer_types"] == ["full_attention"]


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_qwen4s_mtp_layer_is_not_written_for_bridge(to, tmp_path):
    source = twin(QWEN4, tmp_path)
    with pytest.raises(InputError, match="Only ms-swift builds this model's MTP layer"):
        reshard.plan(source, to=to, loader="bridge")
    assert reshard.plan(source, to=to, loader="bridge", mtp="drop").differences == []


@pytest.mark.parametrize(("layers", "reason"), [("1-4", "untrained n-gram table"), ("0-2,4", "has no attention")])
def test_qwen4s_mtp_layer_is_not_written_where_swift_builds_another(layers, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        reshard.plan(twin(QWEN4, tmp_path), to="megatron", loader="swift", layers=layers)


def test_a_drop_reaches_the_count_that_only_qwen4_moe_has(tmp_path):
    source = twin(QWEN4_MOE, tmp_path)
    assert weights.config(source)["text_config"]["num_mtp_layers"] == 1
    reshard.convert(source, tmp_path / "out", "hf", mtp="drop")
    text = weights.config(tmp_path / "out")["text_config"]
    assert (text["num_mtp_layers"], text["mtp_num_hidden_layers"]) == (0, 0)


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("ernie4_5_moe", "model.mtp_linear_proj.0.weight"),
        ("minimax_m2", "model.mtp.layers.0.eh_proj.weight"),
        ("minimax_m3_vl", "language_model.model.mtp.layers.0.eh_proj.weight"),
    ],
)
def test_mtp_layers_that_no_loader_builds_need_mtp_drop(family, key, tmp_path):
    source = twin(f"bridge_{family}", tmp_path)
    weights.edit(source, lambda tensors: tensors.update({key: torch.ones(24, 48)}))
    with pytest.raises(InputError, match="--mtp drop"):
        reshard.plan(source, to="megatron", loader="bridge")
    reshard.plan(source, to="megatron", loader="bridge", mtp="drop")
