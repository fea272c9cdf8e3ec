"""What is known of PEFT's settings is an allow list, and an alpha of 0 is no adapter."""

import dataclasses
import re
import typing

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import reshard
from reshard.formats.peft import settings
from tests.formats.trainers import saves
from tests.support import golden, tiny, weights

IDS = torch.arange(3, 19)[None]
CHANGE_THE_BASE = {"olora", "pissa", "pissa_niter_[number of iters]", "corda", "astra", "loftq"}


@pytest.fixture
def folder(tmp_path):
    return golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)


def with_settings(folder, **changes):
    weights.edit_config(folder / "peft", "adapter_config.json", **changes)
    return reshard.convert(folder / "hf", folder / "out", "hf", adapter=folder / "peft")


def test_every_field_of_the_installed_peft_is_classified():
    classified = [*settings.HEEDED, *settings.WITHOUT_EFFECT, *settings.ALLOWED_VALUES, *settings.VARIANTS]
    fields = dataclasses.fields(peft.LoraConfig)
    assert sorted(classified) == sorted(field.name for field in fields)
    assert {field.name for field in fields if field.metadata.get("is_lora_variant")} <= settings.VARIANTS.keys()


def test_every_initialisation_of_the_installed_peft_is_classified():
    _, named = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])
    assert set(typing.get_args(named)) - CHANGE_THE_BASE == {
        value for value in settings.ALLOWED_VALUES["init_lora_weights"] if isinstance(value, str)
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", settings.ALLOWED_VALUES["init_lora_weights"][1:])
def test_an_allowed_initialisation_leaves_the_base_alone(tmp_path, start):
    model = tiny.build("llama")
    model.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=start)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2)
    model.save_pretrained(tmp_path / "adapter")
    reshard.convert(tmp_path / "base", tmp_path / "out", "hf", adapter=tmp_path / "adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"init_lora_weights": "astra"}, "Astra"),
        ({"init_lora_weights": "next_year"}, "init_lora_weights='next_year'"),
        ({"bias": "scaled"}, "bias='scaled'"),
        ({"kasa_config": {}}, "KaSA"),
        ({"use_next_year": True}, "'use_next_year', which reshard does not know"),
        ({"next_year_config": {}}, "'next_year_config', which reshard does not know"),
        ({"lora_alpha": 0}, "lora_alpha 0"),
        ({"lora_alpha": None}, "lora_alpha None"),
        ({"alpha_pattern": {"q_proj": 0.0}}, "alpha_pattern['q_proj'] 0"),
        ({"target_parameters": True}, "target_parameters True, which is no list"),
        ({"target_parameters": "gate.weight"}, "target_parameters 'gate.weight', which is no list"),
    ],
)
def test_anything_else_is_refused_by_name(folder, changes, words):
    with pytest.raises(reshard.InputError, match=re.escape(words)):
        with_settings(folder, **changes)


def test_a_later_variant_that_is_switched_off_is_no_obstacle(folder):
    assert with_settings(folder, use_next_year=False, next_year_config=None, lora_dtype="bf16").verify["ok"]


def test_swifts_alpha_of_0(folder):
    weights.edit_config(folder / "adapter", "args.json", lora_alpha=0)
    with pytest.raises(reshard.InputError, match="lora_alpha 0"):
        reshard.convert(folder / "hf", folder / "out", "hf", adapter=folder / "adapter")


def test_verls_alpha_of_0(tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_lora", tmp_path)
    meta = next(save.root.rglob("lora_train_meta.json"))
    weights.edit_config(meta.parent, meta.name, lora_alpha=0)
    with pytest.raises(reshard.InputError, match=r"lora_train_meta\.json has lora_alpha 0"):
        reshard.convert(save.source, tmp_path / "out", "hf")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_bridges_alpha_of_0(tmp_path):
    module = "decoder.layers.1.self_attention.linear_qkv.adapter.adapter_k"
    factors = {f"{module}.linear_in.weight": torch.randn(2, 24), f"{module}.linear_out.weight": torch.randn(32, 2)}
    dcp.save(factors, checkpoint_id=tmp_path / "lora", no_dist=True)
    (tmp_path / "lora/run_config.yaml").write_text("peft: {_target_: megatron.bridge.peft.lora.LoRA, alpha: 0, dim: 2}")
    with pytest.raises(reshard.InputError, match=r"peft\.alpha 0"):
        reshard.convert(tiny.save(tmp_path / "hf", "llama"), tmp_path / "out", "hf", adapter=tmp_path / "lora")
