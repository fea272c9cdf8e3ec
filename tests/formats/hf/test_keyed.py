"""Hugging Face to Hugging Face for a model_type that has no family. transformers and torch judge the output."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import reshard
from tests.support import golden, peers, weights

SMALL = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
MODELS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    "whisper": {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}
ODD = {
    "layers.first.weight": torch.linspace(-3, 3, 4096).view(64, 64).bfloat16(),
    "conv": torch.linspace(0, 1, 120).view(2, 3, 4, 5).bfloat16(),
    "scalar": torch.tensor(0.3).bfloat16(),
    "empty": torch.zeros(0, 4).bfloat16(),
    "wide": torch.tensor([1 / 3, 1e30]),
    "ids": torch.arange(5).int(),
    "mask": torch.tensor([[True, False, True]]),
}


def folder_with(tensors, path, **config):
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"model_type": "acme", "dtype": "bfloat16", **config}))
    return path


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert [
        k for k, t in wanted.items() if found[k].dtype != t.dtype or not torch.equal(found[k].double(), t.double())
    ] == []


@pytest.mark.parametrize("kind", MODELS)
def test_a_bin_file_becomes_shards_that_transformers_loads(kind, tmp_path):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind]))
    model.config.save_pretrained(tmp_path / "bin")
    torch.save(model.state_dict(), tmp_path / "bin/pytorch_model.bin")
    result = reshard.convert(tmp_path / "bin", tmp_path / "out", "hf", max_shard_size="8KB")
    assert (result.family, result.warnings, result.verify["ok"]) == (None, [], True)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert_same(transformers.AutoModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    found = reshard.inspect(tmp_path / "out")
    assert (found.family, found.complete, found.layers, found.tensors) == (None, True, None, len(model.state_dict()))
    assert reshard.verify(tmp_path / "bin", tmp_path / "out").ok


def test_any_type_and_shape_is_copied(tmp_path):
    source = folder_with(ODD, tmp_path / "in")
    reshard.convert(source, tmp_path / "out", "hf")
    assert_same(weights.load(tmp_path / "out"), ODD)
    assert (tmp_path / "out/config.json").read_bytes() == (source / "config.json").read_bytes()
    assert reshard.convert(source, tmp_path / "out", "hf").write_bytes == 0


def test_a_cast_leaves_the_setting_that_says_which_keys_attention_has(tmp_path):
    tensors = {"model.layers.0.self_attn.qkv_proj.weight": torch.ones(6, 2).bfloat16()}
    source = folder_with(tensors, tmp_path / "in", attention_projection_layout="fused_qkv")
    reshard.convert(source, tmp_path / "out", "hf", dtype="fp32")
    assert weights.load(tmp_path / "out").keys() == tensors.keys()
    assert weights.config(tmp_path / "out") == weights.config(source) | {"dtype": "float32"}


def test_a_cast_leaves_integers_and_wider_tensors_alone_and_lists_them(tmp_path):
    source = folder_with(ODD, tmp_path / "in")
    (warning,) = reshard.convert(source, tmp_path / "out", "hf", dtype="fp16").warnings
    assert {key for key in ODD if repr(key) in warning} == {"wide", "ids", "mask", "empty"}
    assert_same(
        weights.load(tmp_path / "out"),
        {k: t.half() if t.dtype == torch.bfloat16 and t.numel() else t for k, t in ODD.items()},
    )
    assert weights.config(tmp_path / "out")["dtype"] == "float16"
    assert reshard.verify(source, tmp_path / "out").ok


@pytest.mark.parametrize(
    ("key", "tensor", "kind"),
    [
        ("conv", ODD["conv"].flip(1), "values"),
        ("conv", ODD["conv"].view(3, 2, 4, 5), "shape"),
        ("mask", ~ODD["mask"], "values"),
        ("ids", ODD["ids"].to(torch.int8) + 1, "values"),
    ],
)
def test_a_difference_is_found(key, tensor, kind, tmp_path):
    a, b = folder_with(ODD, tmp_path / "a"), folder_with(ODD | {key: tensor}, tmp_path / "b")
    assert {name: reshard.verify(a, b).first_mismatch[name] for name in ("tensor", "kind")} == {
        "tensor": key,
        "kind": kind,
    }
    assert [found["tensor"] for found in reshard.diff(a, b).different] == [key]


def test_block_fp8_is_dequantised_also_where_experts_are_stacked(tmp_path):
    codes = torch.randn(3, 24, 32, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    scales = torch.arange(1, 13.0).view(3, 2, 2) / 7
    tensors = {"experts": codes, "experts_scale_inv": scales, "norm": torch.ones(3).bfloat16()}
    tensors |= {"a.weight": codes[0].clone(), "a.weight_scale_inv": scales[0].clone()}
    source = folder_with(
        tensors, tmp_path / "in", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]}
    )
    reshard.convert(source, tmp_path / "kept", "hf")
    assert_same(weights.load(tmp_path / "kept"), tensors)
    reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")
    values = (codes.float() * scales.repeat_interleave(16, 1).repeat_interleave(16, 2)[:, :24]).bfloat16()
    assert_same(weights.load(tmp_path / "out"), {"experts": values, "a.weight": values[0], "norm": tensors["norm"]})
    assert "quantization_config" not in weights.config(tmp_path / "out")
    assert reshard.verify(source, tmp_path / "out").ok


def test_packed_int4_is_dequantised(tmp_path):
    folder = golden.unpack("quantised/quant_int4_kimi", tmp_path)
    reshard.convert(weights.edit_config(folder / "quantised", model_type="acme"), tmp_path / "out", "hf", dtype="bf16")
    peers.assert_same_values(tmp_path / "out", folder / "hf")


@pytest.mark.parametrize(
    ("tensors", "settings"),
    [
        ({"a.qweight": torch.arange(8).int().view(2, 4), "a.scales": torch.ones(2).half()}, {"quant_method": "gptq"}),
        ({"a.weight": torch.ones(2, 4).to(torch.float8_e4m3fn)}, {"quant_method": "fp8", "weight_block_size": [4, 4]}),
    ],
)
def test_a_quantisation_that_cannot_be_decoded_is_copied_and_never_cast(tensors, settings, tmp_path):
    source = folder_with(tensors, tmp_path / "in", quantization_config=settings)
    reshard.convert(source, tmp_path / "kept", "hf")
    assert_same(weights.load(tmp_path / "kept"), tensors)
    assert weights.config(tmp_path / "kept")["quantization_config"] == settings
    with pytest.raises(reshard.InputError, match="cannot decode"):
        reshard.convert(source, tmp_path / "out", "hf", dtype="bf16")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"to": "megatron"}, "'acme'.*docs/adding-a-family.md"),
        ({"to": "hf", "verify": "forward"}, "Only a model with a family can be run"),
        ({"to": "hf", "dtype": "fp8"}, "which of a model's weights to quantise"),
        ({"to": "hf", "mtp": "drop"}, "'acme'"),
    ],
)
def test_what_needs_a_family_is_refused(options, words, tmp_path):
    with pytest.raises(reshard.InputError, match=words):
        reshard.convert(folder_with(ODD, tmp_path / "in"), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_index_proves_that_nothing_is_missing(tmp_path):
    reshard.convert(folder_with(ODD, tmp_path / "in"), tmp_path / "out", "hf", max_shard_size="1KB")
    (tmp_path / "out/reshard.json").unlink()
    max((tmp_path / "out").glob("*.safetensors")).unlink()
    with pytest.raises(reshard.InputError, match="missing from the folder"):
        reshard.inspect(tmp_path / "out")
