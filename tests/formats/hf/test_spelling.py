"""Which spelling a --dtype takes for each --loader, and what is refused. tests/engines runs the engines."""

import re

import pytest

import reshard
from reshard.families import registry
from reshard.formats.hf import engine_limits
from tests.encodings import forms
from tests.support import tiny, weights

WIDE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


def dense(folder, family="llama"):
    return tiny.save(folder / "hf", family, **WIDE, head_dim=32)


def moe(folder):
    return tiny.save(folder / "hf", "qwen3_moe", **WIDE, head_dim=32, moe_intermediate_size=128)


def declared(folder):
    return forms.declared(folder)["quantization_config"]


def scale_names(folder):
    return {key.rpartition(".")[2] for key in weights.load(folder) if "_scale" in key}


@pytest.mark.parametrize(
    ("make", "dtype", "loader", "method", "scales"),
    [
        (dense, "fp8", None, "compressed-tensors", {"weight_scale"}),
        (dense, "fp8-ue8m0", None, "compressed-tensors", {"weight_scale"}),
        (dense, "mxfp8", None, "compressed-tensors", {"weight_scale"}),
        (dense, "nvfp4", "transformers", "compressed-tensors", {"weight_scale", "weight_global_scale"}),
        (dense, "nvfp4", "sglang", "modelopt", {"weight_scale", "weight_scale_2"}),
        (moe, "fp8", None, "fp8", {"weight_scale_inv"}),
        (moe, "mxfp8", "vllm", "mxfp8", {"weight_scale"}),
        (moe, "mxfp8", "sglang", "mxfp8", {"weight_scale"}),
        (moe, "mxfp8", "transformers", "mxfp8", {"weight_scale_inv"}),
    ],
)
def test_each_spelling_verifies_against_its_source(make, dtype, loader, method, scales, tmp_path):
    source, out = make(tmp_path), tmp_path / "out"
    assert not reshard.convert(source, out, "hf", dtype=dtype, loader=loader).warnings
    assert declared(out)["quant_method"] == method
    assert scale_names(out) == scales
    assert reshard.verify(source, out).ok
    weights.edit(source, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"][3].neg_())
    assert not reshard.verify(source, out).ok


@pytest.mark.parametrize("dtype", ["fp8", "fp8-ue8m0", "mxfp8"])
def test_a_llama_of_0_2_0_is_kept_by_keep_and_respelt_by_its_dtype(dtype, tmp_path):
    source = dense(tmp_path)
    reshard.convert(source, tmp_path / "new", "hf", dtype=dtype)
    old = tmp_path / "old"
    reshard.convert(tmp_path / "new", old, "hf")
    respelt = {re.sub("_scale$", "_scale_inv", key): value for key, value in weights.load(old).items()}
    weights.edit(old, lambda tensors: (tensors.clear(), tensors.update(respelt)))
    (old / "reshard.json").unlink()
    settings = {"quant_method": dtype.partition("-")[0], "weight_block_size": [1, 32] if "mx" in dtype else [128, 128]}
    weights.edit_config(old, quantization_config=settings)

    assert not reshard.convert(old, tmp_path / "kept", "hf").warnings
    assert scale_names(tmp_path / "kept") == {"weight_scale_inv"}
    reshard.convert(old, tmp_path / "mended", "hf", dtype=dtype)
    assert declared(tmp_path / "mended") == declared(tmp_path / "new")
    assert max((row["relative_error"] for row in reshard.diff(old, tmp_path / "mended").different), default=0) < 1e-2
    with pytest.raises(reshard.InputError, match=r"SGLang skips.*--loader"):
        reshard.convert(source, tmp_path / "like", "hf", dtype="like", like=old)


@pytest.mark.parametrize(("dtype", "engine"), [("mxfp4", "SGLang"), ("mxfp8", "transformers")])
def test_a_silent_misload_requires_the_flag(dtype, engine, tmp_path):
    with pytest.raises(reshard.InputError, match=f"{engine} .* with no error.*--loader"):
        reshard.convert(moe(tmp_path), tmp_path / "out", "hf", dtype=dtype)
    assert not (tmp_path / "out").exists()


def test_a_loud_misload_is_a_warning_that_names_the_way_out(tmp_path):
    [warning] = reshard.convert(dense(tmp_path), tmp_path / "out", "hf", dtype="nvfp4").warnings
    assert "--dtype nvfp4 --loader transformers" in warning


@pytest.mark.parametrize(("dtype", "loader"), [("mxfp4", "sglang"), ("nvfp4", "transformers")])
def test_a_pair_that_cannot_work_is_refused_with_a_dtype_that_can(dtype, loader, tmp_path):
    source = moe(tmp_path)
    with pytest.raises(reshard.InputError) as refusal:
        reshard.convert(source, tmp_path / "out", "hf", dtype=dtype, loader=loader)
    offered = re.search(r"--dtype (\S+)", str(refusal.value))[1]
    assert offered != dtype
    assert not reshard.convert(source, tmp_path / "out", "hf", dtype=offered, loader=loader).warnings


def test_a_release_that_is_copied_needs_no_flag(tmp_path):
    release = forms.unpack("ct_mxfp4", tmp_path) / "quantised"
    reshard.convert(release, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", release)


@pytest.mark.parametrize("dtype", ["mxfp8", "int4"])
def test_the_advice_for_granite_works(dtype, tmp_path):
    source = tiny.save(tmp_path / "hf", "granitemoe", **WIDE)
    with pytest.raises(reshard.InputError, match="stores its experts fused") as refusal:
        reshard.plan(source, "hf", dtype=dtype)
    advice = re.search(r"Give (?:--dtype (\S+) )?--keep-plain (\w+)", str(refusal.value))
    reshard.convert(source, tmp_path / "out", "hf", dtype=advice[1] or dtype, keep_plain=advice[2])
    assert "model.layers.1.block_sparse_moe.experts" in declared(tmp_path / "out")["ignore"]


def test_layers_renumbers_the_engines_names_too(tmp_path):
    reshard.convert(moe(tmp_path), tmp_path / "out", "hf", dtype="nvfp4", keep_plain="layers.1.mlp.experts")
    reshard.convert(tmp_path / "out", tmp_path / "cut", "hf", layers="1")
    listed = [name for name in declared(tmp_path / "cut")["ignore"] if name.endswith(".experts")]
    assert listed == ["model.layers.0.mlp.experts", "*model.layers.0.mlp.experts"]


def test_every_limit_names_families_that_exist():
    named = {family for limit in engine_limits.LIMITS for family in (*limit.families, *limit.but_for)}
    assert named <= set(registry._ALL)
