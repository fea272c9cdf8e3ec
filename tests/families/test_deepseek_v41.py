"""DeepSeek-V4.1 has no family, since no released megatron-core builds it. It must not pass for DeepSeek-V4."""

import pytest

import reshard
from tests.support import peers, weights


@pytest.fixture
def model(tmp_path):
    return weights.edit_config(peers.unpack("bridge_deepseek_v4", tmp_path) / "hf", model_type="deepseek_v41")


@pytest.mark.parametrize("family", [None, "auto", "deepseek_v4"])
def test_it_is_refused_by_name(model, tmp_path, family):
    with pytest.raises(reshard.InputError, match="deepseek_v41"):
        reshard.convert(model, tmp_path / "out", "megatron", family=family)
    assert not (tmp_path / "out").exists()


def test_the_refusal_says_why_and_a_copy_by_keys_works(model, tmp_path):
    with pytest.raises(reshard.InputError, match="no release of megatron-core builds it"):
        reshard.convert(model, tmp_path / "out", "megatron")
    reshard.convert(model, tmp_path / "out", "hf", max_shard_size="20kB")
    weights.assert_same(tmp_path / "out", model)
