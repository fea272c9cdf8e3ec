"""The two forms that Kimi-K2.5 and DeepSeek-V4 ship in. Bridge and compressed-tensors dequantised the twins."""

import pytest
import torch

import reshard
from tests.frontier import peers
from tests.support import golden, weights

KIMI, V4 = "quant_int4_kimi", "quant_deepseek_v4_fp4"


def unpack(name, tmp_path):
    return golden.unpack(f"quantised/{name}", tmp_path)


@pytest.mark.parametrize(("name", "layout"), [(KIMI, {"tp": 2, "ep": 2, "etp": 2}), (V4, {"ep": 2})])
def test_megatron_gets_the_dequantised_values(tmp_path, name, layout):
    folder = unpack(name, tmp_path)
    reshard.convert(folder / "quantised", tmp_path / "mcore", "megatron", **layout)
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert weights.config(tmp_path / "out").keys() & {"quantization_config", "expert_dtype"} == set()


@pytest.mark.parametrize("name", [KIMI, V4])
def test_hugging_face_keeps_the_stored_bytes(tmp_path, name):
    folder = unpack(name, tmp_path)
    reshard.convert(folder / "quantised", tmp_path / "out", "hf")
    ours, theirs = weights.load(tmp_path / "out"), weights.load(folder / "quantised")
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key].view(torch.uint8), theirs[key].view(torch.uint8)) for key in ours)
    assert (
        weights.config(tmp_path / "out")["quantization_config"]
        == weights.config(folder / "quantised")["quantization_config"]
    )


@pytest.mark.parametrize(("name", "ending"), [(KIMI, "weight_packed"), (KIMI, "weight_scale"), (V4, "0.w1.weight")])
def test_one_changed_code_or_scale_fails_verification(tmp_path, name, ending):
    folder = unpack(name, tmp_path)
    assert reshard.verify(folder / "quantised", folder / "hf").ok
    weights.edit(folder / "quantised", lambda t: next(t[key] for key in t if key.endswith(ending)).view(-1)[:1].add_(1))
    assert not reshard.verify(folder / "quantised", folder / "hf").ok


@pytest.mark.parametrize("change", [{"symmetric": False}, {"num_bits": 8}, {"actorder": "group"}, {"group_size": None}])
def test_another_packed_scheme_is_refused(tmp_path, change):
    source = unpack(KIMI, tmp_path) / "quantised"
    settings = weights.config(source)["quantization_config"]
    settings["config_groups"]["group_0"]["weights"] |= change
    with pytest.raises(reshard.InputError, match="symmetric 4-bit groups"):
        reshard.inspect(weights.edit_config(source, quantization_config=settings))


def test_a_tower_models_quantisation_is_declared_with_its_language_model(tmp_path):
    source, settings = (
        peers.unpack("swift_kimi_k25", tmp_path) / "hf",
        weights.config(unpack(KIMI, tmp_path) / "quantised"),
    )
    text = weights.config(source)["text_config"] | {"quantization_config": settings["quantization_config"]}
    reshard.convert(weights.edit_config(source, text_config=text), tmp_path / "out", "hf", dtype="bf16")
    assert "quantization_config" not in weights.config(tmp_path / "out")["text_config"]
