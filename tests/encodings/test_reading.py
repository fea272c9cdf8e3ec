"""Every form gives the values that its own library gives."""

import json

import pytest
import torch

import reshard
from tests.encodings import forms
from tests.support import golden, peers, weights
from tests.support.presets import PRESETS

every_form = pytest.mark.parametrize("name", forms.NAMES)


@every_form
def test_bf16_is_what_the_library_dequantises(name, tmp_path):
    folder = forms.unpack(name, tmp_path)
    result = reshard.convert(folder / "quantised", tmp_path / "out", "hf", dtype="bf16")
    weights.assert_same(tmp_path / "out", folder / "hf")
    assert forms.declared(tmp_path / "out") == {} and not (tmp_path / "out/hf_quant_config.json").exists()
    assert any("activation scales" in rule for rule in result.dropped) == ("modelopt" in name)


@every_form
def test_megatron_gets_the_same_values(name, tmp_path):
    folder = forms.unpack(name, tmp_path)
    reshard.convert(folder / "quantised", tmp_path / "mcore", "megatron", **forms.layout(name))
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert forms.declared(tmp_path / "out") == {} and not list(tmp_path.glob("[mo]*/**/hf_quant_config.json"))


@every_form
def test_keep_keeps_every_byte(name, tmp_path):
    source = forms.unpack(name, tmp_path) / "quantised"
    reshard.convert(source, tmp_path / "out", "hf", max_shard_size="20KB")
    weights.assert_same(tmp_path / "out", source)
    beside = {path: data for path, data in weights.contents(source).items() if "safetensors" not in path}
    assert beside.items() <= weights.contents(tmp_path / "out").items()


@every_form
def test_verify_and_diff_take_it_on_either_side_and_see_one_changed_code(name, tmp_path):
    folder = forms.unpack(name, tmp_path)
    quantised, values, original = (folder / part for part in ("quantised", "hf", "bf16"))
    assert reshard.verify(quantised, values).ok and reshard.verify(values, quantised).ok
    assert reshard.verify(original, quantised).ok == (name != "ct_int4")  # whose a / 7.5 we never use
    assert not reshard.verify(quantised, original).ok
    for pair in ((original, quantised), (quantised, original)):
        assert 0.01 < max(row["relative_error"] for row in reshard.diff(*pair).different) < 0.2

    def change(tensors):
        key = max(
            (key for key in tensors if "layers." in key and tensors[key].element_size() != 2),
            key=lambda k: ("experts" in k, tensors[k].nbytes),
        )
        tensors[key].view(torch.uint8).view(-1)[5:6].bitwise_xor_(6)

    weights.edit(quantised, change)
    assert not reshard.verify(quantised, values).ok and not reshard.verify(original, quantised).ok


@every_form
def test_a_weight_without_one_of_its_scales_is_refused(name, tmp_path):
    source = forms.unpack(name, tmp_path) / "quantised"
    (source / "model.safetensors.index.json").unlink(missing_ok=True)
    key = max(
        key
        for key in weights.load(source)
        if "scale" in key.rpartition(".")[2] and "hc_" not in key and "input" not in key
    )
    with pytest.raises(reshard.InputError, match=f"has no '{key}'"):
        reshard.inspect(weights.edit(source, lambda tensors: tensors.pop(key)))


@pytest.mark.parametrize("name", [name for name in forms.NAMES if "gpt_oss" not in name])
def test_a_model_with_no_family_is_dequantised_too(name, tmp_path):
    folder = forms.unpack(name, tmp_path)
    source = weights.edit_config(folder / "quantised", model_type="acme")
    if "v4" in name:
        with pytest.raises(reshard.InputError, match="cannot decode"):
            reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")
        return
    reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")
    peers.assert_same_values(tmp_path / "out", folder / "hf")


@pytest.mark.parametrize(
    ("change", "outer", "said"),
    [
        ({"symmetric": False}, {}, "zero points"),
        ({"actorder": "group"}, {}, "activation order"),
        ({"actorder": "dynamic"}, {}, "activation order"),
        ({"actorder": True}, {}, "activation order"),
        ({}, {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, "transforms"),
        ({}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "a sparse format"),
        ({"num_bits": 8}, {}, "8-bit int weights"),
        ({"group_size": None}, {}, "group_size"),
        ({}, {"config_groups": [1]}, "is not as compressed-tensors writes it"),
        ({}, {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_a_scheme_that_cannot_be_decoded_is_refused_by_name(change, outer, said, tmp_path):
    source = forms.with_scheme(forms.unpack("int4_kimi", tmp_path) / "quantised", change, **outer)
    with pytest.raises(reshard.InputError, match=said):
        reshard.plan(source, "hf", dtype="bf16")


@pytest.mark.parametrize("order", ["static", "weight"])
def test_an_order_that_only_calibration_saw_is_the_plain_layout(order, tmp_path):
    folder = forms.unpack("int4_kimi", tmp_path)
    reshard.convert(forms.with_scheme(folder / "quantised", {"actorder": order}), tmp_path / "out", "hf", dtype="bf16")
    weights.assert_same(tmp_path / "out", folder / "hf")


@pytest.mark.parametrize(
    ("ending", "said"),
    [("weight_zero_point", "zero points"), ("weight_g_idx", "activation order"), ("pre_quant_scale", "a transform")],
)
def test_the_tensors_can_show_such_a_scheme_too(ending, said, tmp_path):
    extra = {f"model.layers.1.mlp.experts.0.up_proj.{ending}": torch.zeros(64, dtype=torch.int32)}
    source = weights.edit(forms.unpack("int4_kimi", tmp_path) / "quantised", lambda held: held.update(extra))
    with pytest.raises(reshard.InputError, match=said):
        reshard.plan(source, "hf", dtype="bf16")


def test_modelopts_older_releases_declare_it_in_a_side_file_and_scale_the_cache(tmp_path):
    folder = forms.unpack("modelopt_nvfp4", tmp_path)
    cache = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.5) for x in "kv"}
    source = weights.edit(weights.edit_config(folder / "quantised", quantization_config=...), lambda t: t.update(cache))
    for dtype, wanted in (("keep", source), ("bf16", folder / "hf")):
        reshard.convert(source, tmp_path / dtype, "hf", dtype=dtype)
        weights.assert_same(tmp_path / dtype, wanted)
        assert (tmp_path / dtype / "hf_quant_config.json").exists() == (dtype == "keep")
    reshard.convert(folder / "bf16", tmp_path / "like", "hf", dtype="like", like=source)
    weights.assert_same(tmp_path / "like", source)
    assert (tmp_path / "like/hf_quant_config.json").exists()


def test_fp8_by_channel_with_fp32_scales(tmp_path):
    source = golden.unpack("quantised/fp8_per_channel", tmp_path) / "in"
    stored = weights.load(source)
    wanted = {key: value for key, value in stored.items() if not key.endswith("_scale")}
    wanted |= {k: (v.float() * stored[f"{k}_scale"]).bfloat16() for k, v in wanted.items() if f"{k}_scale" in stored}
    reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")
    peers.assert_same_values(tmp_path / "out", wanted)


def test_block_fp8_on_fused_and_transposed_experts(tmp_path):
    folder = golden.unpack("quantised/fp8_fused_transposed", tmp_path)
    reshard.convert(folder / "in", tmp_path / "out", "hf", dtype="bf16")
    found, wanted = weights.load(tmp_path / "out"), weights.load(folder)
    weights.assert_same({key: found[key] for key in wanted}, wanted)
    reshard.convert(folder / "in", tmp_path / "kept", "hf")
    weights.assert_same(tmp_path / "kept", folder / "in")
    reshard.convert(tmp_path / "out", tmp_path / "again", "hf", dtype="like", like=folder / "in")
    assert weights.load(tmp_path / "again").keys() == weights.load(folder / "in").keys()
    assert all(row["relative_error"] < 0.03 for row in reshard.diff(folder / "in", tmp_path / "again").different)


@every_form
def test_a_config_alone_plans_the_bytes_of_its_release(name, tmp_path):
    source = forms.unpack(name, tmp_path) / "quantised"
    alone, real = (reshard.plan(path, "hf", dtype="bf16").source_bytes for path in (source / "config.json", source))
    assert alone == pytest.approx(real, rel=0.03)


def test_modelopts_config_with_no_method_is_planned(tmp_path):
    settings = {"quant_algo": "FP8", "kv_cache_scheme": "FP8", "ignore": ["lm_head"], "producer": {"name": "modelopt"}}
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["mixtral-8x22b"] | {"quantization_config": settings}))
    plan = reshard.plan(tmp_path / "config.json", "megatron", ep=8)
    assert plan.write_bytes / plan.source_bytes == pytest.approx(2, rel=0.01)


def test_a_tower_models_quantisation_is_declared_with_its_language_model(tmp_path):
    source = peers.unpack("swift_kimi_k25", tmp_path) / "hf"
    text = weights.config(source)["text_config"] | forms.declared(forms.unpack("int4_kimi", tmp_path) / "quantised")
    reshard.convert(weights.edit_config(source, text_config=text), tmp_path / "out", "hf", dtype="bf16")
    assert "quantization_config" not in weights.config(tmp_path / "out")["text_config"]
