"""Megatron-LM 0.21 loads an MTP layer from what we write by default, and saves it again with the source's values."""

import pytest
import torch

import reshard
from tests.oracle.trainer import Trainer
from tests.support import golden, peers, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """Its load fails on any key that Megatron-LM passes over."""
    with Trainer("te", tmp_path_factory.mktemp("trainer")) as started:
        yield started


def saved_again(trainer, run, folder):
    trainer.run(1, [*reshard.args(run).flags, "--no-save-optim"], ("save", "default", folder))
    return peers.tensors(folder)


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_the_mtp_layer_arrives(trainer, to, tmp_path):
    source = golden.unpack("te_deepseek_v3_tp2pp2ep2", tmp_path) / "hf"
    reshard.convert(source, tmp_path / "out", to)
    found = saved_again(trainer, tmp_path / "out", tmp_path / "again")
    layer = weights.config(source)["num_hidden_layers"]
    wanted = weights.load(source)[f"model.layers.{layer}.self_attn.o_proj.weight"]
    assert torch.equal(found["mtp.layers.0.transformer_layer.self_attention.linear_proj.weight"], wanted)


def test_it_would_pass_over_the_old_name(trainer, tmp_path):
    source = golden.unpack("te_deepseek_v3_tp2pp2ep2", tmp_path) / "hf"
    for module in ("mtp_model_layer", "transformer_layer"):
        reshard.convert(source, tmp_path / module, "megatron-legacy", mtp_module=module)
    flags = [*reshard.args(tmp_path / "mtp_model_layer").flags, "--load", str(tmp_path / "transformer_layer")]
    with pytest.raises(AssertionError, match=r"passed over.*mtp_model_layer"):
        trainer.run(1, flags)


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_a_model_in_bf16_takes_a_tensor_that_is_stored_in_fp32(trainer, to, tmp_path):
    source = golden.unpack("llama_tp2pp2", tmp_path) / "hf"
    weights.edit(
        source, lambda tensors: tensors.update({"model.norm.weight": tensors["model.norm.weight"].float() / 3})
    )
    reshard.convert(source, tmp_path / "out", to)
    found = saved_again(trainer, tmp_path / "out", tmp_path / "again")
    assert weights.same_bits(
        found["decoder.final_layernorm.weight"], weights.load(source)["model.norm.weight"].bfloat16()
    )
