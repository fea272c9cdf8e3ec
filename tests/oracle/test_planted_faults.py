"""The oracle's controls: each fault, planted in a right checkpoint, must be caught."""

import argparse
import pickle

import pytest
import torch

import reshard
from tests.oracle.judge import as_version_0_16
from tests.oracle.process import RefusedError

pytestmark = pytest.mark.slow

LAYER = "decoder.layers.1."
EXPERT = f"{LAYER}mlp.experts.linear_fc1.weight"
MTP = "mtp.layers.0."


def swap(a, b):
    return lambda state: state.update({a: state[b], b: state[a]})


def change(name, function):
    return lambda state: state.update({name: function(state[name])})


def swap_halves(axis):
    return lambda tensor: torch.cat(tensor.chunk(2, axis)[::-1], axis)


WRONG_VALUES = {
    "gate and up swapped in one expert": change(f"{EXPERT}0", swap_halves(0)),
    "two experts swapped": swap(f"{EXPERT}0", f"{EXPERT}1"),
    "two norms swapped": swap(f"{LAYER}self_attention.q_layernorm.weight", f"{LAYER}self_attention.k_layernorm.weight"),
    "qkv rows out of order": change(f"{LAYER}self_attention.linear_qkv.weight", lambda rows: rows.roll(8, 0)),
    "score bias lost": change(f"{LAYER}mlp.router.expert_bias", torch.zeros_like),
    "mtp's inputs swapped": change(f"{MTP}eh_proj.weight", swap_halves(1)),
    "mtp's norms swapped": swap(f"{MTP}enorm.weight", f"{MTP}hnorm.weight"),
}


def planted(model, folder, fault):
    reshard.convert(str(model.path), str(folder), to="megatron-legacy", **as_version_0_16(model, "megatron-legacy"))
    [path] = folder.glob("*/mp_rank_00/*.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(path)
    fault(saved["model"])
    torch.save(saved, path)
    return folder


@pytest.mark.parametrize("fault", WRONG_VALUES)
def test_a_wrong_value_shows(fault, models, engine, tmp_path):
    model = models("glm4_moe", mtp=3)
    folder = planted(model, tmp_path / "out", WRONG_VALUES[fault])
    assert engine.load(folder, model, {}, "te", {"moe_grouped_gemm": True}) > 0.01


def test_a_missing_weight_is_refused(models, engine, tmp_path):
    model = models("llama")
    folder = planted(model, tmp_path / "out", lambda state: state.pop("decoder.final_layernorm.weight"))
    with pytest.raises(RefusedError, match=r"Missing key.*final_layernorm"):
        engine.load(folder, model, {}, "te")


def test_megatron_lms_lenient_second_try_is_noticed(models, trainer, tmp_path):
    model = models("llama")
    folder = planted(model, tmp_path / "out", lambda state: state.pop("decoder.final_layernorm._extra_state"))
    with pytest.raises(RefusedError, match=r"passed over keys.*final_layernorm"):
        trainer.start(reshard.args(str(folder)).flags, model, {})


def test_a_gap_between_chunks_is_noticed(models, plain, tmp_path):
    model, folder = models("llama"), tmp_path / "out"
    reshard.convert(str(model.path), str(folder), to="megatron", tp=2, executor="local")
    [path] = folder.glob("*/.metadata")
    index = pickle.loads(path.read_bytes())
    index.state_dict_metadata["decoder.layers.mlp.linear_fc2.weight"].chunks.pop()
    path.write_bytes(pickle.dumps(index))
    with pytest.raises(RefusedError, match=r"not overwritten.*linear_fc2"):
        plain.load(folder, model, {}, "local")


def test_a_changed_rope_base_shows(models, trainer, tmp_path):
    model, folder = models("llama"), tmp_path / "out"
    reshard.convert(str(model.path), str(folder), to="megatron", executor="local")
    assert trainer.start([*reshard.args(str(folder)).flags, "--rotary-base", "10000"], model, {}) > 0.01
