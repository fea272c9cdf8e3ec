import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import reshard
from reshard import InputError
from tests.edits.helpers import IDS, logits
from tests.formats.trainers import saves
from tests.support import golden, tiny, weights
from tests.support.post_training import adapted


def on_base(base, adapter, ids=IDS, kind=transformers.AutoModelForCausalLM, **options):
    model = kind.from_pretrained(base, dtype=torch.float32, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(model, adapter)(ids).logits.detach()


@pytest.mark.parametrize("name", [name for name in golden.ADAPTED if "_lora_" in name])
def test_peft_loads_ms_swifts_adapter_and_computes_the_merged_model(name, tmp_path):
    folder = golden.unpack(name, tmp_path)
    base, adapter = folder / "hf", folder / "adapter"
    result = reshard.convert(base, tmp_path / "peft", "peft", adapter=adapter)
    reshard.convert(base, tmp_path / "merged", "hf", adapter=adapter, dtype="fp32")
    torch.testing.assert_close(on_base(base, tmp_path / "peft"), logits(tmp_path / "merged"), rtol=0, atol=1e-4)
    assert result.verify["ok"] and reshard.verify(base, tmp_path / "merged", adapter=tmp_path / "peft").ok
    assert reshard.convert(base, tmp_path / "peft", "peft", adapter=adapter).write_bytes == 0
    assert reshard.plan(base, "peft", adapter=adapter).read_bytes == result.read_bytes


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe", "deepseek_v3"])
def test_fused_experts_of_each_kind(family, tmp_path):
    model = adapted(tmp_path, family, ["gate_up_proj", "down_proj"])
    reshard.convert(tmp_path / "base", tmp_path / "out", "peft", adapter=tmp_path / "adapter", loader="transformers")
    weights.assert_same(tmp_path / "out", tmp_path / "adapter")
    torch.testing.assert_close(on_base(tmp_path / "base", tmp_path / "out"), model(IDS).logits)


@pytest.mark.parametrize("loader", [None, "transformers"])
def test_experts_whose_gate_and_up_were_adapted_apart(loader, tmp_path):
    base = tiny.save(tmp_path / "base", "qwen2_moe")
    shapes = {key.removesuffix(".weight"): value.shape for key, value in weights.load(base).items() if ".mlp." in key}
    factors = {
        f"base_model.model.{module}.lora_{letter}.weight": torch.randn(shape) / 8
        for module, (rows, columns) in shapes.items()
        for letter, shape in (("A", (2, columns)), ("B", (rows, 2)))
    }
    (adapter := tmp_path / "adapter").mkdir()
    weights.save(adapter, factors)
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=3, use_rslora=True).save_pretrained(adapter)
    reshard.convert(base, tmp_path / "out", "peft", adapter=adapter, loader=loader)
    reshard.convert(base, tmp_path / "merged", "hf", adapter=adapter, dtype="fp32")
    torch.testing.assert_close(on_base(base, tmp_path / "out"), logits(tmp_path / "merged"), rtol=0, atol=1e-4)


def test_tables_that_are_adapted_or_saved_whole(tmp_path):
    model = tiny.build("llama")
    model.save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(
        target_modules=["embed_tokens", "v_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    model = peft.get_peft_model(model, settings).eval()
    model.base_model.lm_head.modules_to_save.default.weight.data.mul_(2)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    reshard.convert(tmp_path / "base", tmp_path / "out", "peft", adapter=tmp_path / "adapter", loader="transformers")
    torch.testing.assert_close(on_base(tmp_path / "base", tmp_path / "out"), model(IDS).logits)


def test_verls_own_adapter(tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_lora", tmp_path)
    reshard.convert(save.source, tmp_path / "out", "peft")
    wanted = load_file(save.root / "expected.safetensors")
    found = on_base(save.root / "base", tmp_path / "out", wanted["input_ids"])
    torch.testing.assert_close(found, wanted["logits"], rtol=0, atol=1e-4)


def test_it_needs_an_adapter_and_takes_no_layout_or_forward_check(tmp_path):
    case = saves.field("lora_fused_experts", tmp_path)
    for options, words in (
        ({"adapter": None}, "--adapter"),
        ({"tp": 2}, "no parallel"),
        ({"verify": "forward"}, "no model"),
    ):
        with pytest.raises(InputError, match=words):
            reshard.convert(case / "base", tmp_path / "out", "peft", **{"adapter": case / "adapter"} | options)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("Qwen/Qwen3-0.6B", True),
        ("/home/ada/base", False),
        ("./base", False),
        ("../base", False),
        ("~/base", False),
        ("base", False),
        ("runs/secret/base", False),
        ("C:\\models\\base", False),
        ("s3://private/base", False),
        ("models.internal/base", False),
        (["Qwen/Qwen3-0.6B"], False),
    ],
)
def test_the_base_is_named_only_by_a_hub_id(name, kept, tmp_path):
    case = saves.field("lora_fused_experts", tmp_path)
    weights.edit_config(case / "base", _name_or_path=name)
    reshard.convert(case / "base", tmp_path / "out", "peft", adapter=case / "adapter")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == (name if kept else None)
