"""What is particular to models with a gated DeltaNet."""

import json

import pytest

import reshard
from tests.support import peers, presets, weights


@pytest.fixture
def twin(tmp_path):
    return peers.unpack("bridge_qwen3_next", tmp_path) / "hf"


@pytest.mark.parametrize(
    ("change", "to", "options", "words"),
    [
        ({"num_attention_heads": 8}, "megatron", {"tp": 8}, "4 key heads of the gated DeltaNet.*--tp 4"),
        ({}, "megatron", {"layer_spec": "local"}, "gated DeltaNet only with Transformer Engine"),
        ({}, "megatron", {"key_scheme": "stacked"}, "cannot be stacked"),
        ({}, "nanotron", {}, "gated DeltaNet"),
        ({"linear_num_value_heads": 6}, "hf", {}, "6 value heads do not divide among 4 key heads"),
        ({"layer_types": ["sliding_attention"] * 3}, "hf", {}, "sliding_attention"),
    ],
)
def test_what_cannot_be_is_refused(twin, change, to, options, words):
    (weights.edit_config(twin, **change) / "model.safetensors").unlink()
    with pytest.raises(reshard.InputError, match=words):
        reshard.plan(twin, to, **options)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"linear_key_head_dim": 6, "linear_value_head_dim": 6}, "linear_key_head_dim is 6"),
        ({"layer_types": ["full_attention"] * 3}, "linear_attention_freq"),
    ],
)
def test_a_config_that_the_saved_settings_contradict_is_refused(twin, tmp_path, change, words):
    with pytest.raises(reshard.InputError, match=words):
        reshard.convert(twin.parent / "torch_dist", tmp_path / "out", "hf", like=weights.edit_config(twin, **change))


def test_megatron_lm_is_given_no_flags_for_a_save_in_swifts_order(tmp_path):
    folder = peers.unpack("swift_qwen3_next", tmp_path)
    with pytest.raises(reshard.InputError, match=r"ms-swift builds.*--loader megatron"):
        reshard.args(folder / "torch_dist", like=folder / "hf")


def test_the_release_has_the_parameters_that_transformers_counts(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(presets.PRESETS["qwen3-next-80b"]))
    assert reshard.plan(tmp_path, "megatron", tp=2, pp=4, ep=8, mtp="drop").parameters == 79_674_391_296
