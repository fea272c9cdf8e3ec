"""PEFT's adapters on parameters, such as fused experts, are merged."""

import pytest
import torch
from safetensors.torch import load_file

import reshard
from tests.support import weights
from tests.support.post_training import IDS, adapted, logits


@pytest.mark.parametrize(
    "targets", [["gate_up_proj", "down_proj"], ["experts.down_proj"], ["gate_up_proj"]], ids="+".join
)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe", "deepseek_v3"])
def test_an_adapter_on_fused_experts(family, targets, tmp_path):
    model = adapted(tmp_path, family, targets)
    reshard.convert(tmp_path / "base", tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits(tmp_path / "out"), model(IDS).logits, rtol=0, atol=1e-4)
    assert (logits(tmp_path / "base") - logits(tmp_path / "out")).abs().max() > 0.01


def test_an_adapter_on_the_routers_parameter(tmp_path):
    model = adapted(tmp_path, "qwen3_moe", ["mlp.gate.weight"])
    reshard.convert(tmp_path / "base", tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits(tmp_path / "out"), model(IDS).logits, rtol=0, atol=1e-4)


def test_factors_the_other_way_round_are_told_by_their_shapes(tmp_path):
    """Before PEFT swapped a fused parameter's inputs and outputs, A had the outputs."""
    model = adapted(tmp_path, "qwen3_moe", ["down_proj"])
    path = tmp_path / "adapter/adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    for key in [key for key in tensors if "experts.lora_A" in key]:
        a, b = tensors[key].view(4, 3, -1), tensors[key.replace("_A", "_B")].view(-1, 3, 4)
        tensors[key], tensors[key.replace("_A", "_B")] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    weights.save(tmp_path / "adapter", tensors)
    (tmp_path / "adapter/model.safetensors").rename(path)
    reshard.convert(tmp_path / "base", tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits(tmp_path / "out"), model(IDS).logits, rtol=0, atol=1e-4)


def test_and_are_refused_where_no_shape_tells(tmp_path):
    adapted(tmp_path, "qwen3_moe", ["down_proj"], moe_intermediate_size=24)
    with pytest.raises(reshard.InputError, match="which way round"):
        reshard.inspect(tmp_path / "base", adapter=tmp_path / "adapter")
