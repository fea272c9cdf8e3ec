"""Casts, block FP8 and MXFP4, against the same arithmetic in torch."""

import numpy as np
import pytest
import torch

import reshard
from reshard.ops.base import Copy, Ref
from reshard.ops.dequantise import Dequantise
from reshard.pieces import Box
from tests.support import tiny, weights
from tests.support.fp8 import FP8, fp8_release, spread


def rounded(tensors, dtype):
    return {key: value if "e_score" in key else value.to(dtype) for key, value in tensors.items()}


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32)]
)
def test_a_cast_rounds_once_and_leaves_the_score_bias(tmp_path, name, dtype):
    def refine(tensors):
        tensors.update({key: torch.randn(value.shape) for key, value in tensors.items()})
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = torch.linspace(6.82, 7.06, 12)

    source = weights.edit(tiny.save(tmp_path / "hf", "deepseek_v3"), refine)
    reshard.convert(source, tmp_path / "mcore", "megatron", tp=2, dtype=name)
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", rounded(weights.load(source), dtype))
    assert weights.config(tmp_path / "out")["dtype"] == str(dtype).removeprefix("torch.")
    assert reshard.verify(source, tmp_path / "mcore").ok


def test_every_fp8_code_rounds_as_torch_does_at_ties_and_at_the_ends_of_the_range():
    ties = (1 + torch.arange(512) / 256) * 2.0**-7
    ends = torch.tensor([0, -1.5, 1e-45, 3e-40, 1e-38, 7.59e35, 7.6e35, 3e38, torch.inf, torch.nan])
    scales = torch.cat([ties, ends, torch.rand(2000).mul(60).sub(30).exp()])[None]
    codes = torch.arange(256, dtype=torch.uint8).repeat(4, scales.shape[1])
    stored = {"codes": codes.numpy(), "scales": scales.numpy().view(np.uint32)}
    op = Dequantise(Copy(Ref("", "codes"), "fp8"), Copy(Ref("", "scales"), "fp32"), (4, 256), "bf16")
    ours = torch.from_numpy(op.apply(Box.whole(*codes.shape), lambda ref, box: stored[ref.tensor])).view(torch.bfloat16)
    theirs = (codes.view(FP8).float() * scales.repeat_interleave(256, 1)).bfloat16()
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert torch.equal(ours[~ours.isnan()].view(torch.int16), theirs[~theirs.isnan()].view(torch.int16))


def test_a_value_too_large_for_fp16_is_refused(tmp_path):
    source = weights.edit(tiny.save(tmp_path / "hf", "llama"), lambda t: t["model.norm.weight"].fill_(1e6))
    with pytest.raises(reshard.InputError, match="too large for fp16"):
        reshard.convert(source, tmp_path / "out", "hf", dtype="fp16")
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize(("block", "family"), [([5, 7], "deepseek_v3"), ([32, 32], "qwen3_moe"), ([128, 128], "qwen3")])
def test_fp8_becomes_weight_times_scale_rounded_once(tmp_path, to, block, family):
    exact = fp8_release(tmp_path / "hf", block, family, hidden_size=168, intermediate_size=264)
    reshard.convert(tmp_path / "hf", tmp_path / "mcore", to, tp=4)
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", rounded(exact, torch.bfloat16))
    assert "quantization_config" not in weights.config(tmp_path / "out")
    assert reshard.verify(tmp_path / "hf", tmp_path / "mcore").ok


def test_like_an_fp8_release_gives_a_config_for_plain_weights(tmp_path):
    fp8_release(tmp_path / "hf", [32, 32])
    reshard.convert(tmp_path / "hf", tmp_path / "mcore", "megatron")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf", like=tmp_path / "hf")
    assert "quantization_config" not in weights.config(tmp_path / "out")


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("fp32", torch.float32)])
def test_fp8_to_the_other_types(tmp_path, name, dtype):
    exact = fp8_release(tmp_path / "hf", [32, 48], hidden_size=100)
    reshard.convert(tmp_path / "hf", tmp_path / "out", "hf", dtype=name)
    weights.assert_same(tmp_path / "out", rounded(exact, dtype))


def test_keep_carries_fp8_unchanged(tmp_path):
    fp8_release(tmp_path / "hf", [5, 7])
    reshard.convert(tmp_path / "hf", tmp_path / "out", "hf", max_shard_size="10KB")
    weights.assert_same(tmp_path / "out", tmp_path / "hf")
    assert weights.config(tmp_path / "out") == weights.config(tmp_path / "hf")


def test_fp8_without_its_scales_is_refused(tmp_path):
    key = "model.layers.0.mlp.up_proj.weight"
    source = weights.edit(tiny.save(tmp_path / "hf", "llama"), lambda t: t.update({key: t[key].to(FP8)}))
    with pytest.raises(reshard.InputError, match=r"up_proj\.weight_scale_inv"):
        reshard.convert(source, tmp_path / "out", "megatron")


@pytest.mark.parametrize("memory", ["128MiB", "512MiB"])
def test_writing_fp8_from_tp_shards(tmp_path, memory):
    source = tiny.save(
        tmp_path / "hf",
        "deepseek_v3",
        hidden_size=300,
        intermediate_size=8320,
        moe_intermediate_size=128,
        q_lora_rank=128,
    )
    weights.edit(source, lambda t: t["model.layers.0.mlp.up_proj.weight"][:128].zero_())
    reshard.convert(source, tmp_path / "mcore", "megatron-legacy", tp=4)
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf", dtype="fp8", memory_per_worker=memory)
    found, settings = weights.load(tmp_path / "out"), weights.config(tmp_path / "out")["quantization_config"]
    assert (settings["quant_method"], settings["weight_block_size"]) == ("fp8", [128, 128])
    for key, value in weights.load(source).items():
        if "_proj" not in key:
            assert weights.same_bits(found.pop(key), value)
            assert value.ndim == 1 or key.removesuffix(".weight") in settings["modules_to_not_convert"]
            continue
        scales = found.pop(f"{key}_scale_inv")
        largest = torch.nn.functional.max_pool2d(value.float().abs()[None], 128, ceil_mode=True)[0]
        assert torch.allclose(scales, largest / 448) and scales.min() > 0
        assert weights.same_bits(
            found.pop(key), (value.float() / spread(scales, (128, 128), value.shape)).clamp(-448, 448).to(FP8)
        )
    assert not found
    assert reshard.verify(source, tmp_path / "out").ok


def test_mxfp4_equals_transformers_own_unpacking(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, wanted = tiny.save(tmp_path / "hf", "gpt_oss", hidden_size=64, intermediate_size=64), {}

    def pack(tensors):
        wanted.update(tensors)
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 130, blocks.shape[:-1], dtype=torch.uint8)
            tensors.update({f"{key}_blocks": blocks, f"{key}_scales": scales})
            wanted[key] = convert_moe_packed_tensors(blocks, scales)

    weights.edit_config(weights.edit(source, pack), quantization_config={"quant_method": "mxfp4"})
    reshard.convert(source, tmp_path / "mcore", "megatron", tp=2, etp=1, ep=2)
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", wanted)
    reshard.convert(source, tmp_path / "kept", "hf")
    weights.assert_same(tmp_path / "kept", source)
