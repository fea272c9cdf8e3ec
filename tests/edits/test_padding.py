"""Dummy heads must be zero in every checkpoint that a job takes tensors from."""

import shutil

import pytest

import reshard
from tests.edits.helpers import trained
from tests.support import peers, tiny_vision, weights

A_LOG = "language_model.model.layers.1.self_attn.A_log"


def test_a_later_source_of_an_average_is_checked(tmp_path):
    first = peers.unpack("remote/bridge_kimi_k3", tmp_path) / "hf"
    second = shutil.copytree(first, tmp_path / "second")
    reshard.average([first, second], tmp_path / "sound", "hf")
    weights.edit(second, lambda tensors: tensors[A_LOG][-1:].fill_(0.5))
    with pytest.raises(reshard.InputError, match=rf"{A_LOG}.*/second/.* not zero"):
        reshard.average([first, second], tmp_path / "refused", "hf")
    with pytest.raises(reshard.InputError, match=rf"{A_LOG}.*/second/.* not zero"):
        reshard.open([first, second])
    reshard.average([first, second], tmp_path / "dropped", "hf", drop_dummy_heads=True)
    weights.assert_same(tmp_path / "dropped", tmp_path / "sound")


def teach_dummy_heads(state):
    key = next(key for key in state["model"] if key.startswith("vis") and key.endswith("linear_qkv.weight"))
    state["model"][key][-1].fill_(0.01)


def test_the_tower_of_fill_from_is_checked(tmp_path):
    published = tiny_vision.save(tmp_path / "published", "internvl")
    source, _ = trained(published, tmp_path / "source", lambda key: "vis" in key or "projector" in key)
    base = tmp_path / "base"
    reshard.convert(published, base, "megatron-legacy", tp=2)
    reshard.convert(source, tmp_path / "sound", "hf", fill_from=base)
    weights.edit_rank(weights.rank_files(base)["mp_rank_01"], teach_dummy_heads)
    with pytest.raises(reshard.InputError, match=r"dummy heads in .*/base/.*mp_rank_01.* not zero"):
        reshard.convert(source, tmp_path / "refused", "hf", fill_from=base)
    result = reshard.convert(source, tmp_path / "dropped", "hf", fill_from=base, drop_dummy_heads=True)
    assert any("dummy" in rule for rule in result.dropped)
    weights.assert_same(tmp_path / "dropped", tmp_path / "sound")
