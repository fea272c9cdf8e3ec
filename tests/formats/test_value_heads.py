"""Critics and token classifiers keep their heads."""

import pytest
import torch

import reshard
from tests.formats.trainers import saves
from tests.support import tiny, weights
from tests.support.post_training import BY_TOKEN, IDS, assert_expected, logits
from tests.support.trainers import save_verl


@pytest.mark.parametrize(
    "named", ["Qwen2ForTokenClassification", "Qwen2ForSequenceClassification", "Qwen2ForCausalLM", ""]
)
def test_a_critic_whatever_its_config_says(named, tmp_path):
    case = saves.field("critic_value_head", tmp_path)
    like = named and weights.edit_config(case / "like", architectures=[named])
    result = reshard.convert(case / "ckpt", tmp_path / "out", "hf", like=like or None)
    assert_expected(tmp_path / "out", case, BY_TOKEN)
    assert any("has a bias" in warning for warning in result.warnings) == ("Token" not in named)
    reshard.convert(case / "ckpt", tmp_path / "mcore", "megatron", like=like or None, tp=2, pp=2)
    assert reshard.verify(tmp_path / "out", tmp_path / "mcore").ok


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize("bias", [True, False])
def test_a_token_classifier_comes_back(to, bias, tmp_path):
    source = saves.field("token_classifier", tmp_path) / "in"
    weights.edit(source, lambda tensors: tensors["score.bias"].fill_(0.25) if bias else tensors.pop("score.bias"))
    reshard.convert(source, tmp_path / "mcore", to, tp=2, pp=2, accept="num_labels")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", source)
    assert logits(tmp_path / "out", kind=BY_TOKEN).shape == (1, 16, 1)


def test_verls_critic_has_its_policys_config(tmp_path):
    policy = tiny.build("qwen2").config
    critic = BY_TOKEN.from_config(type(policy)(**policy.to_dict() | {"num_labels": 1})).eval()
    torch.nn.init.ones_(critic.score.bias)
    policy.architectures = ["Qwen2ForCausalLM"]
    reshard.convert(save_verl(tmp_path / "critic", critic.state_dict(), policy), tmp_path / "out", "hf")
    assert torch.equal(logits(tmp_path / "out", kind=BY_TOKEN), critic(IDS).logits)
