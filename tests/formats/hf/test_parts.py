"""Drafters, odd MTP layers and other parts that no block knows: dropped, carried by their keys, or refused."""

import re

import pytest
import torch
import transformers

import reshard
from tests.support import peers, tiny, weights

UP = "model.layers.1.mlp.up_proj.weight"


def noise(*keys, shape=(3, 5)):
    return {key: torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16() for key in keys}


def with_drafter(folder):
    """DeepSeek-V4 with stages that have neither of an MTP layer's norms and projections."""
    source = peers.unpack("bridge_deepseek_v4", folder) / "hf"
    tensors = {key: value for key, value in weights.load(source).items() if not key.startswith("mtp.")}
    layer = {key.removeprefix("layers.0."): value for key, value in tensors.items() if key.startswith("layers.0.")}
    part = {f"mtp.{stage}.{key}": value for stage in range(2) for key, value in layer.items()}
    part |= noise("mtp.0.main_proj.weight", "mtp.1.markov_head.markov_w1.weight")
    weights.save(source, tensors | part)
    return weights.edit_config(source, num_nextn_predict_layers=1), tensors


def with_unpruned_mtp(folder):
    source = peers.unpack("bridge_qwen3_next", folder) / "hf"
    tensors = weights.load(source)
    router = "mtp.layers.0.mlp.gate.weight"
    weights.save(source, tensors | {router: torch.cat([tensors[router]] * 2)})
    return source, {key: value for key, value in tensors.items() if not key.startswith("mtp.")}


def with_keys(family, *keys):
    def make(folder):
        source = tiny.save(folder / "in", family)
        tensors = weights.load(source)
        weights.save(source, tensors | noise(*keys))
        return source, tensors

    return make


ODD_MTP = {
    "drafter": with_drafter,
    "unpruned": with_unpruned_mtp,
    "numbered on": with_keys("deepseek_v3", "model.layers.2.main_proj.weight", "model.layers.3.mlp.gate.weight"),
    "in a family with none": with_keys("qwen2", "model.mtp_layers.0.input_proj.weight"),
}


@pytest.mark.parametrize("kind", ODD_MTP)
def test_odd_mtp_layers_are_dropped_or_carried_whole(kind, tmp_path):
    source, model = ODD_MTP[kind](tmp_path)
    result = reshard.convert(source, tmp_path / "dropped", "hf", mtp="drop")
    weights.assert_same(tmp_path / "dropped", model)
    assert result.dropped["MTP layers"] == len(weights.load(source)) - len(model)

    result = reshard.convert(source, tmp_path / "kept", "hf", max_shard_size="50KB")
    weights.assert_same(tmp_path / "kept", source)
    assert weights.config(tmp_path / "kept") == weights.config(source)
    assert result.family and any("has these tensors under the same keys" in warning for warning in result.warnings)
    assert reshard.verify(source, tmp_path / "kept").ok
    with pytest.raises(reshard.InputError, match="--mtp drop"):
        reshard.convert(source, tmp_path / "refused", "megatron")


@pytest.mark.parametrize("key", ["mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight"])
def test_a_misspelt_weight_of_a_known_mtp_layer_is_not_carried(key, tmp_path):
    source = peers.unpack("bridge_qwen3_next", tmp_path) / "hf"
    weights.edit(source, lambda tensors: tensors.update({key.replace("weight", "wieght"): tensors.pop(key)}))
    with pytest.raises(reshard.InputError, match=f"is '{key}', which the model needs"):
        reshard.convert(source, tmp_path / "out", "hf")


def test_a_module_of_its_own_is_carried_and_cast(tmp_path):
    source = tiny.save(tmp_path / "in", "llama")
    wide = {"audio_tower.scale": torch.tensor([1 / 3], dtype=torch.float64)}
    part = noise("audio_tower.layers.0.fc.weight", "model.layers.1.engram.table", "v_head.summary.weight")
    model = weights.load(source)
    weights.save(source, model | part | wide)
    (warning,) = reshard.convert(source, tmp_path / "kept", "hf").warnings
    assert "audio_tower" in warning
    weights.assert_same(tmp_path / "kept", source)
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "kept", output_loading_info=True)
    assert not loading["missing_keys"]

    reshard.convert(source, tmp_path / "cast", "hf", dtype="fp16")
    weights.assert_same(tmp_path / "cast", {key: value.half() for key, value in (model | part).items()} | wide)
    for options in ({"to": "megatron"}, {"to": "hf", "dtype": "fp8"}, {"to": "hf", "layers": "0"}):
        with pytest.raises(reshard.InputError, match="audio_tower"):
            reshard.convert(source, tmp_path / "refused", **options)

    weights.edit(source, lambda tensors: tensors["v_head.summary.weight"].neg_())
    assert reshard.verify(source, tmp_path / "kept").first_mismatch["tensor"] == "v_head.summary.weight"


def test_a_quantised_drafter_is_dequantised_with_its_model(tmp_path):
    source = tmp_path / "fp8"
    reshard.convert(
        tiny.save(tmp_path / "in", "llama", hidden_size=384, intermediate_size=128), source, "hf", dtype="fp8"
    )
    (source / "reshard.json").unlink()
    drafter = "mtp.0.main_proj.weight"
    weights.edit(source, lambda tensors: tensors.update({drafter + end: tensors[UP + end] for end in ("", "_scale")}))
    reshard.convert(source, tmp_path / "kept", "hf")
    weights.assert_same(tmp_path / "kept", source)
    reshard.convert(source, tmp_path / "plain", "hf", dtype="bf16")
    plain = weights.load(tmp_path / "plain")
    assert weights.same_bits(plain[drafter], plain[UP])
    assert "quantization_config" not in weights.config(tmp_path / "plain")


@pytest.mark.parametrize(
    ("key", "moved"),
    [
        ("audio_tower.weight", True),  # the model lacks it
        ("model.layers.1.mlp.up_proj.bias", False),
        ("model.layers.1.mlpp.up_proj.weight", False),
        ("model.layer.1.other.weight", False),
        ("model.layers.2.engram.weight", False),
        (f"ema.{UP}", False),
        ("model.layers.1.up_proj.weight", False),
        ("side.lora_A.weight", False),
    ],
)
def test_a_stray_weight_of_the_model_is_not_taken_for_a_part(key, moved, tmp_path):
    source = tiny.save(tmp_path / "in", "llama")
    weights.edit(source, lambda tensors: tensors.update({key: tensors.pop(UP) if moved else tensors[UP]}))
    with pytest.raises(reshard.InputError, match=re.escape(f"holds '{key}'")):
        reshard.convert(source, tmp_path / "out", "hf")
