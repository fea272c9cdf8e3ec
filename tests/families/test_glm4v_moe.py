"""What is peculiar to GLM-4.5V. The tests that loop over the peers' checkpoints judge the rest."""

import pytest
import transformers

import reshard
from tests.support import full_size, peers, weights

LAYERS = "model.language_model.layers."


@pytest.fixture
def twin(tmp_path):
    return peers.unpack("bridge_glm4v_moe", tmp_path) / "hf"


def with_text(twin, **changes):
    return weights.edit_config(twin, text_config=weights.config(twin)["text_config"] | changes)


@pytest.mark.parametrize("biased", [False, True])
def test_it_plans_at_full_size(biased, tmp_path):
    """transformers' defaults are GLM-4.5V's sizes, but for these two."""
    text = {"head_dim": 128, "vocab_size": 151552}
    config = transformers.Glm4vMoeConfig(text_config=text, vision_config={"attention_bias": biased}).to_dict()
    assert round(full_size.assert_plans(config, tmp_path, tp=2, pp=2, ep=8) / 1e9) == 108


def test_norms_that_transformers_would_leave_out_are_refused(twin):
    with pytest.raises(reshard.InputError, match="use_qk_norm"):
        reshard.plan(with_text(twin, use_qk_norm=True), to="megatron")


def test_an_mtp_layer_is_refused_unless_it_is_dropped(twin, tmp_path):
    def add(tensors):
        last = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{LAYERS}2.")}
        tensors |= {key.replace(".2.", ".3.", 1): tensor.clone() for key, tensor in last.items()}
        tensors[f"{LAYERS}3.enorm.weight"] = tensors[f"{LAYERS}2.input_layernorm.weight"].clone()

    before = weights.load(twin)
    weights.edit(with_text(twin, num_nextn_predict_layers=1), add)
    with pytest.raises(reshard.InputError, match="--mtp drop"):
        reshard.plan(twin, to="megatron")
    reshard.convert(twin, tmp_path / "saved", "megatron", mtp="drop", loader="swift")
    reshard.convert(tmp_path / "saved", tmp_path / "out", "hf")
    peers.assert_same_values(tmp_path / "out", before)
