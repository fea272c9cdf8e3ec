"""ERNIE 5.5 has no family, since Megatron Bridge builds it on no released megatron-core."""

import pytest

import reshard
from tests.support import peers, weights


@pytest.mark.parametrize("model_type", ["ernie5_5_moe", "ernie5_5"])
def test_it_is_refused_by_name_and_copied_by_its_keys(model_type, tmp_path):
    model = weights.edit_config(peers.unpack("bridge_ernie4_5_moe", tmp_path) / "hf", model_type=model_type)
    with pytest.raises(reshard.InputError, match=f"does not convert {model_type}: no release of megatron-core"):
        reshard.convert(model, tmp_path / "out", "megatron")
    reshard.convert(model, tmp_path / "out", "hf", max_shard_size="20kB")
    weights.assert_same(tmp_path / "out", model)
