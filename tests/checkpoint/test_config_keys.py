"""An unknown key of a config is a warning where nothing reads it, and a difference where something may."""

import shutil

import pytest
import torch
import transformers

import reshard
from tests.support import tiny, weights

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.LlamaForCausalLM"}}


@pytest.fixture
def llama(tmp_path):
    return tiny.save(tmp_path / "hf", "llama", head_dim=2)


def names(plan):
    return [row["name"] for row in plan.differences]


@torch.no_grad()
def next_logits(folder):
    """For one more token after a prompt, from the cache."""
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.arange(3, 20)[None]
    return model(ids[:, -1:], cache=model(ids[:, :-1]).cache).logits


@pytest.mark.parametrize(("key", "heeded"), [("sliding_window", True), ("attention_chunk_size", True), ("cap", False)])
def test_a_key_is_a_difference_just_where_transformers_heeds_it(key, heeded, llama):
    before = next_logits(llama)
    weights.edit_config(llama, **{key: 4})
    assert torch.equal(next_logits(llama), before) != heeded
    plan = reshard.plan(llama, "nanotron")
    assert names(plan) == ([key] if heeded else [])
    assert any(key in warning for warning in plan.warnings) != heeded
    assert names(reshard.plan(llama, "hf")) == []


def test_a_models_own_code_may_read_any_key(llama):
    assert names(reshard.plan(weights.edit_config(llama, **OWN_CODE), "nanotron")) == []
    plan = reshard.plan(weights.edit_config(llama, cap=4), "nanotron")
    assert (names(plan), plan.warnings) == (["cap"], [])


def test_like_changes_an_unknown_key_freely_only_if_nothing_reads_it(llama, tmp_path):
    like = shutil.copytree(llama, tmp_path / "like")
    plan = reshard.plan(weights.edit_config(llama, cap=4, sliding_window=4), "hf", like=like)
    assert names(plan) == ["sliding_window"]
    assert "'cap'" in plan.warnings[0]
    assert sorted(names(reshard.plan(weights.edit_config(llama, **OWN_CODE), "hf", like=like))) == [
        "cap",
        "sliding_window",
    ]
