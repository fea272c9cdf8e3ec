"""A critic in TRL's wrapper keeps its head: under TRL's keys, or as a classifier's score. TRL makes and judges it."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard
from tests.forward.installs import overlay
from tests.support import tiny, weights
from tests.support.post_training import BY_TOKEN, IDS, logits
from tests.support.trainers import save_verl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
SAVES = ["verl", "by module", "save_pretrained"]


@pytest.fixture
def wrapper(monkeypatch):
    monkeypatch.syspath_prepend(overlay("trl"))
    from trl import AutoModelForCausalLMWithValueHead

    return AutoModelForCausalLMWithValueHead


def values(critic):
    _, _, of_each_token = critic.eval()(IDS)
    return of_each_token.detach()


def save(critic, how, folder):
    config = critic.pretrained_model.config
    if how == "verl":
        return save_verl(folder, critic.state_dict(), config, shape=(2,))
    if how == "save_pretrained":
        critic.save_pretrained(folder)
        return folder
    # DeepSpeed and FSDP's own saves name each parameter by its module, and so keep the wrapper's name.
    dcp.save({"model": {key: value.data for key, value in critic.named_parameters()}}, checkpoint_id=folder)
    config.save_pretrained(folder)
    return folder


def classifier_config(source, path):
    (saved,) = source.rglob("config.json")
    changes = {"architectures": ["Qwen2ForTokenClassification"], "num_labels": 1}
    path.write_text(json.dumps(json.loads(saved.read_text()) | changes))
    return path


@pytest.mark.parametrize(
    ("family", "how"), [("glm4_moe", "verl"), ("qwen2", "by module"), ("llama", "save_pretrained")]
)
def test_trl_loads_the_export_with_its_head(wrapper, family, how, tmp_path):
    critic = wrapper.from_pretrained(tiny.build(family))
    out = tmp_path / "out"
    reshard.convert(save(critic, how, tmp_path / "critic"), out, "hf")
    torch.testing.assert_close(values(wrapper.from_pretrained(str(out))), values(critic), rtol=0, atol=1e-5)
    weights.edit(out, lambda tensors: tensors.pop("v_head.summary.weight"))
    assert not torch.allclose(values(wrapper.from_pretrained(str(out))), values(critic), atol=1e-2)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("how", SAVES)
def test_a_classifiers_config_makes_it_the_score(wrapper, how, tied, tmp_path):
    critic = wrapper.from_pretrained(tiny.build("qwen2", tie_word_embeddings=tied))
    source = save(critic, how, tmp_path / "critic")
    with pytest.raises(reshard.InputError, match=r"TRL's value head.*--like.*ForTokenClassification"):
        reshard.convert(source, tmp_path / "mcore", "megatron", loader="verl")
    like = classifier_config(source, tmp_path / "classifier.json")
    result = reshard.convert(source, tmp_path / "mcore", "megatron", like=like, loader="verl", tp=2)
    assert tied or result.dropped["the output layer, which the value head replaces"] == 1
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    torch.testing.assert_close(logits(tmp_path / "out", kind=BY_TOKEN)[..., 0], values(critic), rtol=0, atol=1e-5)
