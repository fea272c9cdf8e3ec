"""Queries, keys and values of different heights in one array. Phi-3 stands for the families that store them so."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import reshard
from reshard.families import Family, fields, names, registry
from reshard.formats.peft import in_memory, served
from tests.oracle.reference import IDS
from tests.support import any_type

PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    fields=(
        *fields.sizes(max_positions=4096),
        fields.heads(),
        fields.rope(),
        fields.ignored("resid_pdrop", "embd_pdrop"),
    ),
    names={**names.DENSE, **names.fused_qkv("self_attn.qkv_proj.weight"), **names.fused_mlp("mlp", "mlp")},
)
QKV = "model.layers.0.self_attn.qkv_proj.weight"
WIDE = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}  # 256 rows of queries, and 128 of keys


@pytest.fixture(autouse=True)
def known(monkeypatch):
    monkeypatch.setattr(registry, "BUILT_IN", (*registry.BUILT_IN, PHI3))


def convert(source, target, to="hf", **options):
    reshard.convert(source, target, to, executor="local", **options)
    return target


def tensors(folder):
    return load_file(folder / "model.safetensors")


def test_each_block_of_the_array_has_its_scale(tmp_path):
    source = any_type.save(tmp_path / "hf", "phi3", **WIDE)
    stored = tensors(convert(source, tmp_path / "fp8", dtype="fp8", loader="transformers"))
    scales = stored[f"{QKV}_scale_inv"]
    assert scales.shape == (4, 2)
    values = stored[QKV].float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    torch.testing.assert_close(values, tensors(source)[QKV], rtol=2**-4, atol=1e-5)
    assert torch.equal(tensors(convert(tmp_path / "fp8", tmp_path / "plain", dtype="fp32"))[QKV], values)


@pytest.mark.parametrize(("dtype", "kv_heads"), [("fp8", 1), ("nvfp4", 2)], ids=["a block", "one scale for all"])
def test_parts_that_would_share_a_scale_stay_plain(dtype, kv_heads, tmp_path):
    source = any_type.save(tmp_path / "hf", "phi3", **WIDE, num_key_value_heads=kv_heads)
    stored = tensors(convert(source, tmp_path / "out", dtype=dtype, loader="vllm"))
    assert stored[QKV].is_floating_point()
    assert stored[QKV].element_size() > 1
    assert "qkv_proj" in json.dumps(json.loads((tmp_path / "out/config.json").read_text())["quantization_config"])


def test_an_adapter_of_the_array_is_merged_and_written(tmp_path, monkeypatch):
    monkeypatch.setattr("reshard.formats.peft.parameters.SHOWN", {*in_memory.SHOWN, "phi3"})
    monkeypatch.setitem(served.SERVED, "phi3", served.SERVED["llama"])
    source = any_type.save(tmp_path / "hf", "phi3")
    lora = peft.LoraConfig(r=2, target_modules=["qkv_proj", "gate_up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(any_type.build("phi3"), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    merged = convert(source, tmp_path / "merged", adapter=tmp_path / "adapter")
    written = convert(source, tmp_path / "written", "peft", adapter=tmp_path / "adapter")
    with torch.no_grad():
        expected = adapted(IDS).logits
        for model in (
            transformers.AutoModelForCausalLM.from_pretrained(merged),
            peft.PeftModel.from_pretrained(any_type.build("phi3"), written),
        ):
            torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
