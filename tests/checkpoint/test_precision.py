"""What a model keeps in fp32 stays so under a cast, and its config names the type of the rest."""

import re

import pytest
import torch
import transformers

import reshard
from tests.support import peers, tiny, weights

SCORE_BIAS = r"e_score_correction_bias|expert_bias"
# What a cast of a model that is wholly fp32 leaves so.
ALWAYS = {
    "bridge_qwen3_5_moe": r"A_log|linear_attn\.norm",
    "bridge_qwen3_next": r"A_log|linear_attn\.norm",
    "bridge_nemotron_h": rf"A_log|mixer\.D$|\.gate\.weight|{SCORE_BIAS}",
    "bridge_beam": rf"mlp\.gate\.weight|{SCORE_BIAS}",
    "bridge_muse_spark": rf"residual_gate|mlp\.gate\.weight|{SCORE_BIAS}",
    "bridge_minimax_m3_vl": rf"patch_embedding|moe\.gate\.weight|{SCORE_BIAS}",
    "bridge_glm5_next": rf"A_log|dt_bias|hc_|_hc\.|compress_ape|{SCORE_BIAS}",
    "bridge_glm4_moe_lite": SCORE_BIAS,
    "bridge_gemma3_text": "nothing",
}


def widen(folder, wanted=lambda key: True):
    """Give these tensors values that only fp32 holds."""

    def change(tensors):
        for key, tensor in tensors.items():
            if tensor.is_floating_point() and wanted(key):
                tensors[key] = tensor.float() * (1 + 2**-12)

    return weights.edit(folder, change)


def cast(tensors, dtype, kept):
    return {
        key: tensor if kept(key) or not tensor.is_floating_point() else tensor.to(dtype)
        for key, tensor in tensors.items()
    }


def types_named(config):
    own = [config[key] for key in ("dtype", "torch_dtype") if key in config]
    return own + [name for part in config.values() if isinstance(part, dict) for name in types_named(part)]


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("name", ALWAYS)
def test_a_cast_of_a_model_in_fp32_leaves_only_what_its_family_keeps(name, flag, dtype, tmp_path):
    source = widen(peers.unpack(name, tmp_path) / "hf")
    reshard.convert(source, tmp_path / "out", "hf", dtype=flag)
    weights.assert_same(tmp_path / "out", cast(weights.load(source), dtype, re.compile(ALWAYS[name]).search))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [*(name for name in peers.TWINS if name != "swift_kimi_k25"), *tiny.FAMILIES])
def test_what_transformers_holds_in_fp32_is_not_rounded(name, dtype, tmp_path):
    """transformers cannot load the tower of Kimi's twin."""
    source = tiny.save(tmp_path / "hf", name) if name in tiny.FAMILIES else peers.unpack(name, tmp_path) / "hf"
    towered = "vision_config" in weights.config(source)
    kind = transformers.AutoModelForImageTextToText if towered else transformers.AutoModelForCausalLM
    kind.from_pretrained(source, dtype=dtype).save_pretrained(tmp_path / "saved")
    wide = {key for key, tensor in weights.load(tmp_path / "saved").items() if tensor.dtype == torch.float32}
    wide &= weights.load(source).keys()
    before = weights.load(widen(source, wide.__contains__))
    reshard.convert(source, tmp_path / "out", "hf", dtype="bf16" if dtype == torch.bfloat16 else "fp16")
    after = weights.load(tmp_path / "out")
    assert [key for key in wide if not weights.same_bits(before[key], after[key])] == []


def test_a_norm_that_the_model_does_not_keep_is_cast(tmp_path):
    source = widen(tiny.save(tmp_path / "hf", "llama"), lambda key: "norm" in key)
    reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")
    assert {tensor.dtype for tensor in weights.load(tmp_path / "out").values()} == {torch.bfloat16}


def test_layers_that_are_stacked_get_the_wider_type(tmp_path):
    router = "model.layers.1.mlp.gate.weight"
    source = widen(tiny.save(tmp_path / "hf", "qwen3_moe"), router.__eq__)
    reshard.convert(source, tmp_path / "out", "megatron", dtype="bf16")
    stacked = peers.tensors(tmp_path / "out")["decoder.layers.mlp.router.weight"]
    assert weights.same_bits(stacked[1], weights.load(source)[router])


def test_a_cast_to_fp32_widens_what_is_kept_too(tmp_path):
    reshard.convert(peers.unpack("bridge_qwen3_next", tmp_path) / "hf", tmp_path / "out", "hf", dtype="fp32")
    assert {tensor.dtype for tensor in weights.load(tmp_path / "out").values()} == {torch.float32}


def test_dequantising_leaves_a_log(tmp_path):
    source = widen(peers.unpack("bridge_qwen3_5_moe_text", tmp_path) / "hf", lambda key: "A_log" in key)
    reshard.convert(source, tmp_path / "small", "hf", dtype="mxfp8", loader="vllm")
    reshard.convert(tmp_path / "small", tmp_path / "out", "hf", dtype="bf16")
    before, after = weights.load(source), weights.load(tmp_path / "out")
    assert {weights.same_bits(before[key], after[key]) for key in before if "A_log" in key} == {True}


@pytest.mark.parametrize("way", ["cast", "through Megatron", "like a narrower model"])
def test_every_nested_type_follows_the_weights(way, tmp_path):
    source = peers.unpack("bridge_qwen3_5", tmp_path) / "hf"
    config = weights.config(source)
    weights.edit_config(
        source, **{key: config[key] | {"dtype": "bfloat16"} for key in ("text_config", "vision_config")}
    )
    if way == "cast":
        reshard.convert(source, tmp_path / "out", "hf", dtype="fp32")
    else:
        reshard.convert(source, tmp_path / "mcore", "megatron", dtype="fp32", loader="bridge")
        reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf", like=source if "like" in way else None)
    assert types_named(weights.config(tmp_path / "out")) == ["float32"] * 3
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.float32


@pytest.mark.parametrize(("named", "to"), [("float16", "hf"), ("float32", "megatron")])
def test_a_config_stays_as_it_is_in_a_copy_and_where_its_type_rounds_nothing(named, to, tmp_path):
    source = weights.edit_config(tiny.save(tmp_path / "hf", "llama"), dtype=named)
    reshard.convert(source, tmp_path / "there", to)
    reshard.convert(tmp_path / "there", tmp_path / "out", "hf")
    assert weights.config(tmp_path / "out") == weights.config(source)


def test_the_type_follows_the_headers_of_like(tmp_path):
    release = tiny.save(tmp_path / "release", "llama")
    source = weights.edit_config(widen(tiny.save(tmp_path / "hf", "llama")), dtype="float32")
    weights.edit_config(release, dtype="float32")
    reshard.convert(source, tmp_path / "out", "hf", dtype="like", like=release)
    assert weights.config(tmp_path / "out")["dtype"] == "bfloat16"
