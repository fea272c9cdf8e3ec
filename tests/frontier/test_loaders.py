"""--loader and --model-class: who will load the output, and what each of them needs."""

import json

import pytest
import torch
from click.testing import CliRunner

import reshard
from reshard.cli.app import app
from tests.frontier import peers
from tests.support import tiny, weights

BOTH = sorted(
    {name.partition("_")[2] for name in peers.NAMES if name.startswith("swift_") and f"bridge{name[5:]}" in peers.NAMES}
)


def record(folder):
    return json.loads((folder / "reshard.json").read_text())["options"]


@pytest.mark.parametrize(
    ("kind", "saver", "loader"),
    [(kind, "swift", "bridge") for kind in BOTH] + [(kind, "bridge", "swift") for kind in BOTH if kind != "nemotron_h"],
)
def test_one_peers_checkpoint_converts_straight_to_the_others(kind, saver, loader, tmp_path):
    """Each peer has its own twin, so the other's tensors are judged through what its twin converts to."""
    folder = peers.unpack(f"{saver}_{kind}", tmp_path)
    options = {"loader": loader, "dtype": "fp32", "vocab_multiple": 1, "ep": 2}
    reshard.convert(folder / "torch_dist", tmp_path / "straight", "megatron", like=folder / "hf", **options)
    reshard.convert(folder / "hf", tmp_path / "from twin", "megatron", **options)
    peers.assert_same_values(peers.tensors(tmp_path / "straight"), peers.tensors(tmp_path / "from twin"))
    assert record(tmp_path / "straight")["loader"] == loader


@pytest.mark.parametrize(
    ("name", "options", "loader", "model_class", "last_norm"),
    [
        ("bridge_qwen3_5_moe_text", {}, "bridge", "hybrid", "decoder.final_norm.weight"),
        ("bridge_qwen3_5_moe_text", {"model_class": "gpt"}, "bridge", "gpt", "decoder.final_layernorm.weight"),
        ("bridge_qwen3_5_moe_text", {"loader": "swift"}, "swift", "gpt", "decoder.final_layernorm.weight"),
        ("bridge_deepseek_v4", {}, "bridge", "hybrid", "decoder.final_norm.weight"),
        ("bridge_minimax_m2", {}, "bridge", "gpt", "decoder.final_layernorm.weight"),
    ],
)
def test_the_choice_is_recorded_named_and_read_back(name, options, loader, model_class, last_norm, tmp_path):
    twin = peers.unpack(name, tmp_path) / "hf"
    flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    summary = CliRunner().invoke(app, ["convert", str(twin), str(tmp_path / "out"), "--to", "megatron", *flags]).stdout
    assert (record(tmp_path / "out")["loader"], record(tmp_path / "out")["model_class"]) == (loader, model_class)
    assert f"{loader}, " in summary and model_class in summary
    assert last_norm in peers.index(tmp_path / "out")
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf")
    peers.assert_same_values(tmp_path / "back", twin)


@pytest.mark.parametrize(
    ("family", "loader", "by_layer"),
    [("qwen3_moe", "slime", True), ("qwen3_moe", "verl", False), ("qwen3_moe", None, False), ("qwen3", "slime", False)],
)
def test_slime_alone_gets_an_moes_keys_by_layer(family, loader, by_layer, tmp_path):
    reshard.convert(tiny.save(tmp_path / "hf", family), tmp_path / "out", "megatron", loader=loader)
    assert any(key.startswith("decoder.layers.1.") for key in peers.index(tmp_path / "out")) == by_layer
    assert ("[1]*2" in reshard.args(tmp_path / "out", loader=loader).flags) == by_layer
    assert record(tmp_path / "out").get("loader") == loader


@pytest.mark.parametrize("loader", ["megatron", "bridge", "swift", "verl"])
def test_a_released_family_is_the_same_for_the_other_loaders(loader, tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen3_moe")
    for name, options in {"usual": {}, "asked": {"loader": loader}}.items():
        reshard.convert(source, tmp_path / name, "megatron", **options)
    usual, asked = ({p.name: p.read_bytes() for p in (tmp_path / n).glob("iter*/*.*")} for n in ("usual", "asked"))
    assert usual == asked


@pytest.mark.parametrize(
    ("name", "to", "options", "words"),
    [
        ("bridge_qwen3_5_moe", "megatron", {"loader": "slime"}, "how slime holds qwen3_5_moe.*--loader bridge or"),
        ("bridge_deepseek_v4", "megatron", {"loader": "swift"}, "how ms-swift holds deepseek_v4"),
        ("bridge_gemma4", "megatron", {"loader": "megatron"}, "how Megatron-LM holds gemma4"),
        ("bridge_qwen3_next", "megatron-legacy", {"loader": "swift"}, "ms-swift loads no rank files"),
        ("bridge_qwen3_next", "megatron", {"loader": "swift", "model_class": "hybrid"}, "only as gpt"),
        ("bridge_nemotron_h", "megatron", {"loader": "swift"}, "skips the weights of a layer that is a dense MLP"),
        ("bridge_nemotron_h", "megatron", {"model_class": "gpt"}, "gpt model cannot hold"),
        ("bridge_nemotron_h", "megatron-legacy", {"experts": "sequential"}, "always groups its experts"),
        ("bridge_glm4_moe_lite", "hf", {"loader": "bridge"}, "--loader"),
    ],
)
@pytest.mark.parametrize("command", ["plan", "convert"])
def test_a_pair_that_nothing_has_judged_is_refused(name, to, options, words, command, tmp_path):
    twin, target = peers.unpack(name, tmp_path) / "hf", [tmp_path / "out"] * (command == "convert")
    with pytest.raises(reshard.InputError, match=words):
        getattr(reshard, command)(twin, *target, to=to, **options)
    assert not (tmp_path / "out").exists()


def test_flags_are_refused_for_a_checkpoint_that_the_loader_holds_otherwise(tmp_path):
    folder = peers.unpack("swift_qwen3_next", tmp_path)
    with pytest.raises(reshard.InputError, match="Convert it with --loader megatron"):
        reshard.args(folder / "torch_dist", like=folder / "hf")
    with pytest.raises(reshard.InputError, match="is not held as Megatron-LM holds"):
        reshard.args(folder / "torch_dist", like=folder / "hf", loader="megatron")


def test_hunyuans_mtp_layer_is_held_as_deepseeks(tmp_path):
    """benchmarks.peers.check has both peers export this."""
    twin = peers.add_hunyuan_mtp(peers.unpack("bridge_hy_v3", tmp_path) / "hf")
    reshard.convert(twin, tmp_path / "out", "megatron")
    found, wanted = peers.tensors(tmp_path / "out"), weights.load(twin)
    for name in ("enorm", "hnorm", "eh_proj", "final_layernorm"):
        assert torch.equal(found[f"mtp.layers.0.{name}.weight"], wanted[f"model.layers.3.{name}.weight"])
