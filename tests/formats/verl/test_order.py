"""The order of parameters that reshard knows is the one that transformers gives."""

import pytest
import torch
import transformers

from reshard.checkpoint.checkpoint import ReadOptions
from reshard.formats.verl import order
from reshard.formats.verl.model import in_transformers, parameters_of
from reshard.sources.detect import open_checkpoint
from reshard.sources.locations import store_at
from tests.support import peers, tiny, tiny_vision

BIASES = {"attention_bias": True, "mlp_bias": True}
# Settings that add modules, or take another's place.
VARIANTS = [
    ("llama", BIASES),
    ("qwen3", BIASES | {"tie_word_embeddings": True}),
    ("qwen2_moe", {"mlp_only_layers": [0]}),
    ("qwen3_moe", {"mlp_only_layers": [0], "attention_bias": True}),
    ("deepseek_v2", {"q_lora_rank": None}),
    ("deepseek_v3", {"q_lora_rank": None}),
    ("llama", {"num_hidden_layers": 12}),
]


def save(model_type, folder):
    if model_type in tiny.FAMILIES:
        return tiny.save(folder, model_type)
    if model_type in tiny_vision.FAMILIES:
        return tiny_vision.save(folder, model_type)
    [name] = [name for name in peers.TWINS if name.partition("_")[2] == model_type]
    return peers.unpack(name, folder) / "hf"


def assert_as_in_transformers(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    described = open_checkpoint(store_at(folder, None, "source"), ReadOptions(keep_mtp=False)).model
    items = in_transformers(described)
    assert [(item.key, item.shape) for item in items] == [(k, tuple(v.shape)) for k, v in model.state_dict().items()]
    assert [item.key for item in parameters_of(items)] == [key for key, _ in model.named_parameters()]


@pytest.mark.parametrize("model_type", order.ORDERS)
@pytest.mark.sample("qwen2", "qwen3_moe", "deepseek_v3", "qwen3_5_moe")
def test_each_row(model_type, tmp_path):
    assert_as_in_transformers(save(model_type, tmp_path))


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_optional_modules(family, changes, tmp_path):
    assert_as_in_transformers(tiny.save(tmp_path, family, **changes))


def test_a_value_head_comes_last(tmp_path):
    transformers.AutoModelForTokenClassification.from_config(tiny.build("qwen2").config).save_pretrained(tmp_path)
    assert_as_in_transformers(tmp_path)


def test_a_swap_of_two_norms_is_noticed(tmp_path, monkeypatch):
    swapped = {**order.ORDERS["llama"], "layers": "self_attn mlp post_attention_layernorm input_layernorm"}
    monkeypatch.setitem(order.ORDERS, "llama", swapped)
    with pytest.raises(AssertionError):
        assert_as_in_transformers(tiny.save(tmp_path, "llama"))
