"""Every form is written with the codes and scales of its own library, so that the engines can load it."""

import json
import re

import pytest
import torch

import reshard
from benchmarks import synthetic
from reshard.storage.local import LocalStore
from tests.encodings import forms
from tests.support import peers, tiny, weights

NAMED = {
    "int4_kimi": "int4",
    "mxfp4_gpt_oss": "mxfp4",
    "deepseek_v4_fp4": "mxfp4",
    "ct_mxfp4": "mxfp4",
    "mxfp8": "mxfp8",
    "modelopt_nvfp4": "nvfp4",
}
LOADER = {"ct_mxfp4": "vllm", "ct_nvfp4": "vllm"}  # another loader would misread their experts
DTYPES = ("fp8", "fp8-ue8m0", "int4", "mxfp4", "mxfp8", "nvfp4")
WIDE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}


def moe(folder, **changes):
    return tiny.save(folder, "qwen3_moe", **WIDE | HEADS | changes)


def from_ranks(name, folder):
    reshard.convert(folder / "bf16", folder / "ranks", "megatron-legacy", **forms.layout(name))
    return folder / "ranks"


@pytest.mark.parametrize("ranks", [False, True])
@pytest.mark.parametrize("name", NAMED)
def test_a_named_form_gives_the_librarys_bytes(name, ranks, tmp_path):
    folder = forms.unpack(name, tmp_path)
    source = from_ranks(name, folder) if ranks else folder / "bf16"
    result = reshard.convert(source, tmp_path / "out", "hf", dtype=NAMED[name], loader="vllm")
    wanted = {key: value for key, value in weights.load(folder / "quantised").items() if "input_scale" not in key}
    if name == "mxfp8":  # the library's own name for the scales is one that vLLM refuses
        wanted = {key.removesuffix("_inv"): value for key, value in wanted.items()}
    weights.assert_same(tmp_path / "out", wanted)
    assert not result.warnings


@pytest.mark.parametrize("ranks", [False, True])
@pytest.mark.parametrize("name", forms.NAMES)
def test_like_gives_the_release(name, ranks, tmp_path):
    folder = forms.unpack(name, tmp_path)
    source, release = from_ranks(name, folder) if ranks else folder / "bf16", folder / "quantised"
    result = reshard.convert(source, tmp_path / "out", "hf", dtype="like", like=release, loader=LOADER.get(name))
    wanted = weights.load(release)
    if name == "ct_int4":  # a / 7 always. Kimi's fixture has the same input
        kimi = weights.load(forms.unpack("int4_kimi", tmp_path) / "quantised")
        wanted |= {key: value for key, value in kimi.items() if key.endswith(("_packed", "_scale"))}
    weights.assert_same(tmp_path / "out", wanted)
    assert weights.config(tmp_path / "out") == weights.config(release)
    assert (tmp_path / "out/hf_quant_config.json").exists() == ("modelopt" in name)
    assert any("activation scales" in warning for warning in result.warnings) == ("modelopt" in name)


def test_powers_of_two_are_bridges_for_each_matrix_that_the_engines_can_split(tmp_path):
    folder = forms.unpack("fp8_ue8m0", tmp_path)
    result = reshard.convert(from_ranks("fp8_ue8m0", folder), tmp_path / "out", "hf", dtype="fp8-ue8m0")
    found, theirs, plain = (weights.load(path) for path in (tmp_path / "out", folder / "quantised", folder / "bf16"))
    quantised = {key for key in found if f"{key}_scale_inv" in found or key.endswith("_scale_inv")}
    assert {key.split(".")[-2] for key in quantised} == {"q_b_proj", "kv_b_proj", "o_proj"}
    weights.assert_same(found, {key: (theirs if key in quantised else plain)[key] for key in found})
    assert forms.declared(tmp_path / "out")["quantization_config"]["scale_fmt"] == "ue8m0"
    assert "stayed plain" in result.warnings[0]


def ignored(folder):
    settings = forms.declared(folder)["quantization_config"]
    listed = {*settings.get("ignore", ()), *settings.get("modules_to_not_convert", ())}
    return listed & {key.rpartition(".")[0] for key in weights.load(folder)}  # the rest are the engines' names


def plain_modules(folder):
    held = weights.load(folder).items()
    return {
        k.removesuffix(".weight") for k, v in held if k.endswith(".weight") and v.ndim == 2 and v.element_size() == 2
    }


@pytest.mark.parametrize("dtype", ["fp8", "fp8-ue8m0"])
def test_a_width_that_engines_cannot_split_stays_plain_with_its_mlp(dtype, tmp_path):
    """GLM-4.5-Air's dense layer is 85.5 blocks wide."""
    source = tiny.save(tmp_path / "hf", "glm4_moe", **WIDE | HEADS | {"intermediate_size": 192})
    [warning] = reshard.convert(source, tmp_path / "out", "hf", dtype=dtype).warnings
    dense = {f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up", "down")}
    assert {name for name in plain_modules(tmp_path / "out") if "_proj" in name} == dense
    assert ignored(tmp_path / "out") == plain_modules(tmp_path / "out") and "model.layers.0.mlp.gate_proj" in warning


@pytest.mark.parametrize("dtype", DTYPES)
def test_keep_plain_takes_the_fused_siblings_along_and_lists_them_all(dtype, tmp_path):
    patterns = ["layers.0.self_attn.k_proj", r"re:.*layers\.1\.mlp\.experts\.2\.down"]
    result = reshard.convert(
        moe(tmp_path / "hf"), tmp_path / "out", "hf", dtype=dtype, keep_plain=patterns, loader="vllm"
    )
    plain = plain_modules(tmp_path / "out")
    assert ignored(tmp_path / "out") == plain
    assert {f"model.layers.0.self_attn.{x}_proj" for x in "qkv"} | {"model.layers.1.mlp.experts.0.up_proj"} <= plain
    assert not any(name.startswith("model.layers.0.mlp.experts") for name in plain)
    assert ("model.layers.0.self_attn.o_proj" in plain) == (dtype == "int4")
    assert "stayed plain too" in result.warnings[0]


def test_keep_plain_adds_to_a_releases_lists(tmp_path):
    folder = forms.unpack("modelopt_nvfp4", tmp_path)
    reshard.convert(
        folder / "bf16", tmp_path / "out", "hf", dtype="like", like=folder / "quantised", keep_plain="o_proj"
    )
    listed = weights.config(tmp_path / "out", "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert ignored(tmp_path / "out") == set(listed) == plain_modules(tmp_path / "out")
    assert not any("o_proj.input_scale" in key for key in weights.load(tmp_path / "out"))


@pytest.mark.parametrize("listed", [5, "lm_head"])
def test_keep_plain_refuses_to_add_to_what_is_no_list(listed, tmp_path):
    folder = forms.unpack("modelopt_nvfp4", tmp_path)
    declared = weights.config(folder / "quantised")["quantization_config"]
    like = weights.edit_config(folder / "quantised", quantization_config=declared | {"ignore": listed})
    with pytest.raises(reshard.InputError, match=f"--like has ignore {listed!r}, which is no list"):
        reshard.convert(folder / "bf16", tmp_path / "out", "hf", dtype="like", like=like, keep_plain="o_proj")


def test_keep_plain_adds_to_a_list_that_only_a_side_file_has(tmp_path):
    folder = forms.unpack("modelopt_nvfp4", tmp_path)
    release = weights.edit_config(folder / "quantised", quantization_config=...)
    reshard.convert(folder / "bf16", tmp_path / "out", "hf", dtype="like", like=release, keep_plain="o_proj")
    listed = weights.config(tmp_path / "out", "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert "model.layers.0.self_attn.o_proj" in listed
    assert "quantization_config" not in weights.config(tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"dtype": "int4", "keep_plain": "self_atn"}, "matches no module"),
        ({"dtype": "int4", "keep_plain": "re:("}, "no regular expression"),
        ({"dtype": "int4", "keep_plain": "experts"}, "No weight"),
        ({"dtype": "bf16", "keep_plain": "experts"}, "Leave it out"),
        ({"dtype": "like"}, "follows the headers of --like"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, said, tmp_path):
    with pytest.raises(reshard.InputError, match=said):
        reshard.plan(moe(tmp_path), "hf", **options)


@pytest.mark.parametrize("dtype", ["int4", "mxfp4", "mxfp8", "nvfp4"])
def test_compressed_tensors_reads_our_files_as_we_do(dtype, tmp_path):
    """Only a dense model gets MXFP8 and NVFP4 in its spelling."""
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    if dtype in ("int4", "mxfp4"):
        source = tiny.save(tmp_path / "hf", "deepseek_v3", **WIDE, q_lora_rank=32, kv_lora_rank=32)
    else:
        source = tiny.save(tmp_path / "hf", "llama", **HEADS, hidden_size=128, intermediate_size=256)
    reshard.convert(source, tmp_path / "out", "hf", dtype=dtype, loader="transformers")
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf", dtype="bf16")
    theirs = CompressedTensorsDequantizer(tmp_path / "out").validate(weights.load(tmp_path / "out"))
    peers.assert_same_values(tmp_path / "back", theirs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_result_gives_the_errors_that_diff_measures(dtype, tmp_path):
    source = weights.edit(
        moe(tmp_path / "hf"), lambda t: t["model.layers.1.mlp.experts.3.up_proj.weight"][:, ::16].mul_(9)
    )
    first, again = (
        reshard.convert(source, tmp_path / "out", "hf", dtype=dtype, loader="vllm").quantisation for _ in range(2)
    )
    measured = {row["tensor"]: row for row in reshard.diff(source, tmp_path / "out").different}
    assert first == again and first["tensors"] == len(measured)
    assert first["worst"][0]["relative_error"] == pytest.approx(
        max(r["relative_error"] for r in measured.values()), rel=0.02
    )
    for row in first["worst"]:
        assert row["relative_error"] == pytest.approx(measured[row["tensor"]]["relative_error"], rel=0.02)
        assert row["max_error"] == pytest.approx(measured[row["tensor"]]["max_error"], rel=0.06)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_and_tiny_values_come_back_finite_and_what_is_not_finite_is_refused(dtype, tmp_path):
    keys = [f"model.layers.0.mlp.experts.{n}.{part}_proj.weight" for n in (0, 1) for part in ("gate", "up", "down")]

    def change(tensors):
        for key in keys[:3]:
            tensors[key].zero_()
        tensors[keys[3]][:64].zero_()
        tensors[keys[5]].mul_(1e-37)

    source = weights.edit(moe(tmp_path / "hf"), change)
    json.dumps(
        reshard.convert(source, tmp_path / "out", "hf", dtype=dtype, accept="zeros", loader="vllm").to_dict(),
        allow_nan=False,
    )
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf", dtype="fp32", accept="zeros")
    back = weights.load(tmp_path / "back")
    assert not any(back[key].any() for key in keys[:3]) and not back[keys[3]][:64].any()
    assert back[keys[5]].abs().max() < 1e-35
    for number, value in enumerate((torch.nan, -torch.inf)):
        weights.edit(source, lambda tensors, value=value: tensors[keys[4]][3, 7:8].fill_(value))
        with pytest.raises(reshard.InputError, match=r"experts\.1\.up holds NaN or infinity"):
            reshard.convert(source, tmp_path / str(number), "hf", dtype=dtype, loader="vllm")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_bytes_depend_neither_on_the_memory_nor_on_a_restart(dtype, tmp_path, monkeypatch):
    """Each matrix spans several units, and every fourth rank's edge lies inside a block."""
    sizes = {"hidden_size": 1152, "intermediate_size": 4224, "num_hidden_layers": 1, "vocab_size": 64}
    source = tiny.save(tmp_path / "hf", "llama", **HEADS | sizes)
    whole = reshard.convert(source, tmp_path / "whole", "hf", dtype=dtype)
    reshard.convert(source, tmp_path / "ranks", "megatron", tp=4)
    options = {"dtype": dtype, "memory_per_worker": "48MiB", "workers": 1}
    real, count = LocalStore.write_part, iter(range(100))

    def write_part(store, *arguments):
        if next(count) == 1:
            raise reshard.StorageError("Full.")
        return real(store, *arguments)

    with monkeypatch.context() as patch, pytest.raises(reshard.StorageError):
        patch.setattr(LocalStore, "write_part", write_part)
        reshard.convert(tmp_path / "ranks", tmp_path / "out", "hf", **options)
    resumed = reshard.convert(tmp_path / "ranks", tmp_path / "out", "hf", **options)
    weights.assert_same(tmp_path / "out", tmp_path / "whole")
    assert resumed.quantisation["relative_error"] == pytest.approx(whole.quantisation["relative_error"], rel=0.02)


def test_a_plan_counts_the_pass_that_finds_the_scales(tmp_path):
    source = moe(tmp_path / "hf")
    plans = {dtype: reshard.plan(source, "hf", dtype=dtype) for dtype in ("mxfp4", "nvfp4")}
    assert plans["nvfp4"].read_bytes > 1.8 * plans["mxfp4"].read_bytes
    assert reshard.convert(source, tmp_path / "out", "hf", dtype="nvfp4").read_bytes == plans["nvfp4"].read_bytes


def test_like_casts_fp32_masters_to_the_releases_types(tmp_path):
    folder = forms.unpack("int4_kimi", tmp_path)
    reshard.convert(folder / "bf16", tmp_path / "masters", "megatron", dtype="fp32")
    reshard.convert(tmp_path / "masters", tmp_path / "out", "hf", dtype="like", like=folder / "quantised")
    weights.assert_same(tmp_path / "out", folder / "quantised")


def test_one_form_becomes_another(tmp_path):
    folder = forms.unpack("modelopt_nvfp4", tmp_path)
    reshard.convert(folder / "quantised", tmp_path / "values", "hf", dtype="fp32")
    for name in ("quantised", "values"):
        reshard.convert(
            (folder if name == "quantised" else tmp_path) / name, tmp_path / f"{name}-int4", "hf", dtype="int4"
        )
    ours, theirs = (weights.load(tmp_path / f"{name}-int4") for name in ("quantised", "values"))
    weights.assert_same(*({k: v for k, v in side.items() if "experts" in k} for side in (ours, theirs)))
    assert not (tmp_path / "quantised-int4/hf_quant_config.json").exists()
    assert not any("input_scale" in key for key in ours)


def test_fused_experts_are_written_one_by_one_or_refused(tmp_path):
    config = weights.config(peers.unpack("bridge_qwen3_5_moe_text", tmp_path) / "hf")
    config |= {"hidden_size": 32, "moe_intermediate_size": 32}
    source = synthetic.save(tmp_path / "hf", config, sparse=True)
    reshard.convert(source, tmp_path / "out", "hf", dtype="nvfp4", accept="zeros")
    assert any(re.search(r"experts\.0\.up_proj\.weight_scale_2", key) for key in weights.load(tmp_path / "out"))
    granite = tiny.save(tmp_path / "granite", "granitemoe", hidden_size=96, intermediate_size=64)
    with pytest.raises(reshard.InputError, match="stores its experts fused"):
        reshard.plan(granite, "hf", dtype="mxfp8")
