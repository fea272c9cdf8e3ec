"""A config that allows another context than the checkpoint was made for."""

import shutil

import pytest
import torch
import transformers

import reshard
from tests.support import peers, runs, tiny, weights

IDS = torch.arange(3, 100)[None]


@pytest.fixture
def source(tmp_path):
    return tiny.save(tmp_path / "hf", "llama", head_dim=2)


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


@pytest.mark.parametrize("via", ["hf", "megatron", "nanotron"])
def test_a_longer_trained_context_is_carried(via, source, tmp_path):
    like = shutil.copytree(source, tmp_path / "like")
    weights.edit_config(source, max_position_embeddings=256)
    reshard.convert(source, run := tmp_path / "run", via, executor="local")
    for carried in run.rglob("huggingface"):
        shutil.rmtree(carried)
    result = reshard.convert(run, out := tmp_path / "out", "hf", like=like, executor="local")
    assert "raised from 64 to 256" in result.warnings[0]
    assert weights.config(out)["max_position_embeddings"] == 256
    assert torch.equal(logits(out), logits(source))


def test_but_not_where_a_scaling_is_computed_from_the_configs_length(tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    weights.edit_config(source, rope_parameters={"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0})
    reshard.convert(source, run := tmp_path / "run", "megatron", executor="local")
    reshard.convert(runs.edit_args(run, carried=True, seq_length=256), out := tmp_path / "out", "hf", executor="local")
    assert torch.equal(logits(out), logits(source))


@pytest.mark.parametrize("length", [32, 4096])
def test_a_like_that_moves_such_a_length_is_refused_unless_accepted(length, source, tmp_path):
    weights.edit_config(source, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0})
    like = weights.edit_config(shutil.copytree(source, tmp_path / "like"), max_position_embeddings=length)
    with pytest.raises(reshard.InputError, match="--accept max_position_embeddings"):
        reshard.convert(source, tmp_path / "out", "hf", like=like, executor="local")
    reshard.convert(source, tmp_path / "out", "hf", like=like, executor="local", accept=["max_position_embeddings"])
    assert weights.config(tmp_path / "out")["max_position_embeddings"] == length


@pytest.mark.parametrize("index", ["{}", '{"weight_map": []}', '{"weight_map": {"lm_head.weight": 1}}'])
def test_a_like_whose_index_has_no_usable_weight_map_is_refused(index, tmp_path):
    source = peers.unpack("bridge_qwen3_next", tmp_path) / "hf"  # a family whose spelling follows the keys of --like
    like = shutil.copytree(source, tmp_path / "like", ignore=shutil.ignore_patterns("*.safetensors"))
    (like / "model.safetensors.index.json").write_text(index)
    with pytest.raises(reshard.InputError, match=r"like/model\.safetensors\.index\.json has no usable weight_map"):
        reshard.convert(source, tmp_path / "out", "hf", like=like, executor="local")
    assert not (tmp_path / "out").exists()
