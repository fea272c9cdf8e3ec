"""An input past a limit is refused at once, in a short message that names the limit."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import reshard
from reshard.containers import documents
from reshard.errors import some
from tests.support import plain_model, weights


@pytest.fixture
def source(tmp_path):
    return plain_model.save(tmp_path / "hf", ffn=256, layers=1)


def refusal(source, to="hf", **options):
    with pytest.raises(reshard.InputError) as refused:
        reshard.plan(source, to, **options)
    assert len(str(refused.value)) < 600
    return str(refused.value)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"to": "megatron", "pp": 99991, "pipeline_layout": "E(|)*99990tL"}, "limit of 4,096 stages"),
        ({"to": "megatron", "pipeline_layout": "Et*9999999L"}, "100,000 characters"),
        ({"to": "megatron", "pipeline_layout": "E(tttt)*99999L"}, "100,000 characters"),
        ({"vocab_size": 10**11}, "below 2,147,483,648"),
        ({"layers": "0-99999999999"}, "9999 at most"),
        ({"set": "a=" + "[" * 64 + "]" * 64}, "limit of 64 deep"),
        ({"set": "a=" + "[" * 100_000}, "limit of 64 deep"),
        ({"set": "a." * 64 + "a=1"}, "limit of 64 deep"),
        ({"dtype": "int4", "keep_plain": "[" * 50_000}, "limit of 1,000 characters"),
    ],
)
def test_an_option(source, options, said):
    assert said in refusal(source, **options)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_hidden_layers": 10**9}, "limit of 4,096"),
        ({"num_attention_heads": 10**9}, "limit of 4,096"),
        ({"rms_norm_eps": 10**400}, "not a usable value"),
    ],
)
def test_a_number_in_a_config(source, changes, said):
    weights.edit_config(source, **changes)
    assert said in refusal(source)


@pytest.mark.parametrize("key", ["vocab_size", "intermediate_size", "head_dim"])
def test_a_config_alone_with_too_long_an_axis(source, key):
    (source / "model.safetensors").unlink()
    weights.edit_config(source, **{key: 10**10})
    assert "limit of 2,147,483,647" in refusal(source, "megatron")


def test_a_huge_tracker_is_not_read(source, tmp_path):
    reshard.convert(source, tmp_path / "run", "megatron")
    os.truncate(tmp_path / "run" / "latest_checkpointed_iteration.txt", 1 << 40)
    assert "Write an iteration number" in refusal(tmp_path / "run")
    with pytest.raises(reshard.InputError, match="Write an iteration number"):
        reshard.args(tmp_path / "run" / "iter_0000001")


def test_a_json_file_of_too_many_values(source, monkeypatch):
    monkeypatch.setattr(documents, "MAX_JSON_VALUES", 1000)
    weights.edit_config(source, lists=[[]] * 501)
    assert "limit is 1,000 values" in refusal(source)


def test_a_huge_index_is_not_read(source):
    (source / "model.safetensors").rename(source / "model-00001-of-00001.safetensors")
    index = source / "model.safetensors.index.json"
    index.write_text("{")
    os.truncate(index, 1 << 40)
    assert "limit is 256 MiB" in refusal(source)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"lora_alpha": 10**400}, "which is no number"),
        ({"rank_pattern": {f"{number}.*": 2 for number in range(20_001)}}, "limit of 20,000 expressions"),
    ],
)
def test_an_adapters_settings(source, tmp_path, settings, said):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    key = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    save_file({key: np.ones((8, 256), np.float32)}, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | settings))
    assert said in refusal(source, adapter=adapter)


def test_folders_that_nest_too_deep(source):
    (source / ("a/" * 101)).mkdir(parents=True)
    assert "limit of 100 deep" in refusal(source)


def test_a_long_name_is_cut_in_a_message():
    assert len(some(["a" * 100_000])) == 300
