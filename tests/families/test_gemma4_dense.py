"""What is peculiar to Gemma 4 without experts. The tests that loop over the peers' checkpoints judge the rest."""

import re

import pytest
import torch
import transformers

import reshard
from tests.support import full_size, peers, weights

UNREAD = re.compile(r"language_model\.layers\.[23]\.self_attn\.[kv]_")


def _layer_types(layers, period):
    return ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]


def _text(layers, period, hidden, ffn, heads, kv_heads, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | attention | {"layer_types": _layer_types(layers, period)} | more


_SMALL_TOWERS = {"vision_config": {"use_clipped_linears": True}, "audio_config": {}}
_LARGE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72}
_LARGE_TOWER |= {"num_attention_heads": 16, "num_key_value_heads": 16, "standardize": True}
_KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
# By its billions of parameters, each release's sizes.
RELEASES = {
    5: {"text_config": _text(35, 5, 1536, 6144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True)}
    | _SMALL_TOWERS,
    8: {"text_config": _text(42, 6, 2560, 10240, 8, 2, num_kv_shared_layers=18)} | _SMALL_TOWERS,
    31: {
        "text_config": _text(60, 6, 5376, 21504, 32, 16, hidden_size_per_layer_input=0, **_KEYS_ARE_VALUES),
        "vision_config": _LARGE_TOWER,
    },
}


@pytest.fixture
def folder(tmp_path):
    return peers.unpack("bridge_gemma4_e2b", tmp_path)


def with_text(twin, **changes):
    return weights.edit_config(twin, text_config=weights.config(twin)["text_config"] | changes)


def without(twin, pattern):
    def remove(tensors):
        for key in list(filter(pattern.search, tensors)):
            del tensors[key]

    return weights.edit(twin, remove)


@pytest.mark.parametrize("billions", RELEASES)
def test_it_plans_at_full_size(billions, tmp_path):
    config = transformers.Gemma4Config(**RELEASES[billions]).to_dict()
    assert round(full_size.assert_plans(config, tmp_path, tp=2) / 1e9) == billions


def test_a_fine_tuned_model_may_lack_the_tensors_that_nothing_reads(folder, tmp_path):
    """save_pretrained leaves them out, and Megatron Bridge's model has them."""
    peers.model(folder / "hf").bfloat16().save_pretrained(tmp_path / "tuned")
    tuned = weights.load(tmp_path / "tuned")
    assert len(weights.load(folder / "hf").keys() - tuned.keys()) == 6

    reshard.convert(tmp_path / "tuned", tmp_path / "saved", "megatron", tp=2)
    assert peers.tensors(tmp_path / "saved").keys() == peers.tensors(folder / "torch_dist").keys()
    assert reshard.verify(tmp_path / "tuned", tmp_path / "saved").ok
    reshard.convert(tmp_path / "saved", tmp_path / "out", "hf")
    exported = weights.load(tmp_path / "out")
    peers.assert_same_values({key: exported[key] for key in exported if not UNREAD.search(key)}, tuned)
    expected = weights.load(folder)
    with torch.no_grad():
        assert (peers.model(tmp_path / "out")(expected["input_ids"]).logits - expected["logits"]).abs().max() < 1e-4


def test_a_quantised_model_may_lack_them_too(folder, tmp_path):
    reshard.convert(folder / "hf", tmp_path / "small", "hf", dtype="fp8", loader="transformers")
    reshard.convert(tmp_path / "small", tmp_path / "whole", "hf", dtype="bf16")
    reshard.convert(without(tmp_path / "small", UNREAD), tmp_path / "out", "hf", dtype="bf16")
    found, wanted = weights.load(tmp_path / "out"), weights.load(tmp_path / "whole")
    assert {key for key in wanted if not torch.equal(found[key], wanted[key])} == set(filter(UNREAD.search, wanted))


def test_keys_that_a_layer_reads_must_be_there(folder):
    twin = without(folder / "hf", re.compile(r"language_model\.layers\.1\.self_attn\.k_proj"))
    with pytest.raises(reshard.InputError, match=r"lacks .*layers\.1\.self_attn\.k_proj"):
        reshard.plan(twin, to="megatron")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pp": 2}, "cannot pipeline"),
        ({"layers": [0, 1, 3]}, "Leave out --layers"),
        ({"vocab_size": 400}, "vocab_size_per_layer_input"),
        ({"key_scheme": "stacked"}, "cannot be stacked"),
    ],
)
def test_what_the_model_does_not_allow_is_refused(options, words, folder):
    with pytest.raises(reshard.InputError, match=words):
        reshard.plan(folder / "hf", to="megatron", **options)


def test_a_layer_with_none_to_share_with_is_refused(folder):
    with pytest.raises(reshard.InputError, match="no layer of its kind"):
        reshard.plan(with_text(folder / "hf", num_kv_shared_layers=3), to="megatron")


@pytest.mark.parametrize("key", ["num_kv_shared_layers", "hidden_size_per_layer_input"])
def test_a_model_with_experts_has_neither_part(key, tmp_path):
    twin = with_text(peers.unpack("bridge_gemma4", tmp_path) / "hf", **{key: 1})
    with pytest.raises(reshard.InputError, match=key):
        reshard.plan(twin, to="megatron")


def test_a_config_that_shares_otherwise_than_the_run_is_refused(tmp_path):
    """Every shape is the same, so only the saved settings show it."""
    folder = peers.unpack("bridge_gemma4_e4b", tmp_path)
    with pytest.raises(reshard.InputError, match="num_kv_shared_layers"):
        reshard.plan(folder / "torch_dist", to="hf", like=with_text(folder / "hf", num_kv_shared_layers=1))


@pytest.mark.slow
def test_the_forward_check_refuses_layers_that_share(folder, tmp_path):
    with pytest.raises(reshard.InputError, match="keys and values from another"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", verify="forward", executor="local")
    assert not (tmp_path / "out").exists()
