"""Every way of nesting the language model's keys is treated alike."""

import copy

import pytest

from reshard.config import LANGUAGE_PARTS, ModelConfig
from reshard.dtypes import main_dtype
from reshard.encodings import registry
from reshard.encodings.base import method

nested = pytest.mark.parametrize("part", LANGUAGE_PARTS)


@nested
def test_a_key_is_set_in_the_language_models_part_and_in_its_copy_at_the_top(part):
    document = {"vocab_size": 8, part: {"vocab_size": 8}, "vision_config": {"hidden_size": 2}}
    before = copy.deepcopy(document)
    changed = ModelConfig(document).with_language_keys({"vocab_size": 9, "hidden_size": 4})
    assert changed == {"vocab_size": 9, part: {"vocab_size": 9, "hidden_size": 4}, "vision_config": {"hidden_size": 2}}
    assert document == before


def test_a_flat_config_takes_the_keys_of_a_part_at_its_top():
    assert ModelConfig({"a": 1}).with_written({"text_config.a": 2, "b": 3}) == {"a": 2, "b": 3}
    assert ModelConfig({"text_config": {}}).with_written({"text_config.a": 2}) == {"text_config": {"a": 2}}


@nested
def test_a_narrow_type_in_the_language_models_part_would_round_the_weights(part):
    config = ModelConfig({"dtype": "float32", part: {"torch_dtype": "bfloat16"}})
    assert config.would_round("fp32")
    assert not config.would_round("bf16")
    assert config.with_dtype("fp32") == {"dtype": "float32", part: {"torch_dtype": "float32"}}


def test_a_quantisations_own_type_does_not_follow_the_weights():
    document = {"quantization_config": {"dtype": "float16"}}
    assert ModelConfig(document).with_dtype("fp32") == document | {"torch_dtype": "float32"}


@nested
def test_a_quantisation_in_the_language_models_part_is_seen_and_can_be_removed(part):
    document = {part: {"vocab_size": 8, "quantization_config": {"quant_method": "fp8"}}}
    assert method(document) == "fp8"
    assert registry.quantised_like(document, {}) == {part: {"vocab_size": 8}}


def test_the_main_type_is_the_plain_float_with_the_most_values():
    assert main_dtype([("fp32", 3), ("bf16", 2), ("fp8", 100), ("bf16", 2)]) == "bf16"
    assert main_dtype([("int64", 1)]) is None
