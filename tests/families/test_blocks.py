"""What a family or a block leaves unsaid is refused, and never skipped."""

import dataclasses

import pytest

import reshard
from reshard.blocks.gqa import megatron as gqa
from reshard.families.family import Fused
from reshard.families.registry import family_of
from reshard.formats.hf.keys import entries
from tests.support import golden, peers, tiny, weights


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"attn.q": Fused("self_attn.qkv.weight", ("q", "k", "v"))}, "attn.q by Fused"),
        ({"experts.up": Fused("mlp.experts.gate", ("gate",))}, "experts.0.up by Fused"),
        ({"attn.k": "self_attn.v_proj.weight"}, "two tensors under model.layers.0.self_attn.v_proj.weight"),
    ],
)
def test_a_name_that_would_lose_a_tensor_is_refused(names, words):
    config = tiny.BASE | tiny.FAMILIES["qwen3_moe"] | {"model_type": "qwen3_moe"}
    family = family_of(config)
    with pytest.raises(reshard.InputError, match=words):
        list(entries(dataclasses.replace(family, names=family.names | names), family.read(config)))


def test_two_mtp_layers_are_refused_where_the_family_has_keys_for_one(tmp_path):
    config = weights.config(peers.unpack("bridge_qwen3_next", tmp_path) / "hf")
    family = family_of(config)
    with pytest.raises(reshard.InputError, match="--mtp drop"):
        list(entries(family, family.read(config).replace({"mtp_layers": 2})))


def test_a_parameter_with_no_place_in_the_optimizers_order_is_refused(tmp_path, monkeypatch):
    modules = gqa.MegatronGqa.MODULES
    monkeypatch.setattr(gqa.MegatronGqa, "MODULES", modules._replace(registered=modules.registered[2:]))
    source = golden.unpack("v021_llama_tp2dp2_optim_dp_reshardable", tmp_path) / "torch_dist"
    with pytest.raises(reshard.InputError, match=r"where in its buffers.*linear_proj"):
        reshard.convert(source, tmp_path / "out", "megatron")
