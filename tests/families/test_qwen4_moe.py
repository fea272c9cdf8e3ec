"""What qwen4_moe has beyond qwen4_exp. The tests that loop over the peers' checkpoints judge the rest."""

import pytest
import torch
import transformers

import reshard
from reshard.families.registry import family_of
from tests.support import full_size, peers, weights

INDEXER = ("indexer_n_heads", "indexer_kv_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio")


def renamed(twin):
    """A checkpoint of qwen4_exp as one of qwen4_moe."""
    path = twin / "config.json"
    path.write_text(path.read_text().replace("qwen4_exp", "qwen4_moe").replace("Qwen4Exp", "Qwen4Moe"))
    return twin


def test_bridge_holds_it_as_qwen4_exp(tmp_path):
    """Megatron Bridge has only that name for the model. The logits show that it is the same."""
    folder = peers.unpack("bridge_qwen4_exp", tmp_path)
    twin = renamed(folder / "hf")
    model = peers.model(twin)
    assert type(model) is transformers.Qwen4MoeForConditionalGeneration
    expected = weights.load(folder)
    with torch.no_grad():
        assert (model(expected["input_ids"]).logits - expected["logits"]).abs().max() < 1e-4

    reshard.convert(twin, tmp_path / "out", "megatron", loader="bridge", vocab_multiple=1, **peers.layout(folder))
    ours, theirs = peers.tensors(tmp_path / "out"), peers.tensors(folder / "torch_dist")
    peers.assert_same_values({key: ours[key] for key in theirs}, theirs)
    reshard.convert(folder / "torch_dist", tmp_path / "back", "hf", like=twin)
    peers.assert_same_values(tmp_path / "back", twin)
    assert weights.config(tmp_path / "back")["model_type"] == "qwen4_moe"


def test_the_indexers_defaults_are_those_of_transformers():
    whole = transformers.Qwen4MoeConfig().to_dict()
    bare = whole | {"text_config": {key: value for key, value in whole["text_config"].items() if key not in INDEXER}}
    arch = family_of(bare).read(bare)
    assert arch == family_of(whole).read(whole)
    assert arch.unmapped == {}


def test_an_export_for_an_engine_states_the_defaults_that_it_lacks(tmp_path):
    twin = peers.unpack("swift_qwen4_moe", tmp_path) / "hf"
    text = weights.config(twin)["text_config"]
    del text["indexer_kv_heads"], text["indexer_compress_ratio"]
    weights.edit_config(twin, text_config=text | {"indexer_budget": 8})
    reshard.convert(twin, tmp_path / "out", "hf", loader="vllm")
    written = weights.config(tmp_path / "out")["text_config"]
    assert (written["indexer_kv_heads"], written["indexer_compress_ratio"]) == (1, 4)


@pytest.mark.parametrize("loader", ["bridge", "swift"])
def test_it_plans_at_full_size(loader, tmp_path):
    """No model of this type is public, so the sizes are the defaults of transformers' class."""
    config = transformers.Qwen4MoeConfig(text_config={"ple_layer_ids": [2], "eos_token_id": 248044}).to_dict()
    full_size.assert_plans(config, tmp_path, loader=loader, tp=2, ep=8)
