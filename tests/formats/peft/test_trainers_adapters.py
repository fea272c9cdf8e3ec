"""PEFT's adapters as trainers leave them: trained on a part of the base, or still in shards. PEFT's logits judge."""

import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import reshard
from tests.formats.peft.bases import save
from tests.support import golden, tiny, weights
from tests.support.post_training import CAUSAL, IDS, assert_expected, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trained(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) / 8)
    return model


def merged(base, adapter, out):
    reshard.convert(base, out, "hf", adapter=adapter, dtype="fp32", executor="local", loader="transformers")
    return out


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_an_adapter_of_the_language_model_alone_leaves_the_tower(tmp_path, family):
    base = save(family, tmp_path)
    targets = ["in_proj_qkv", "out_proj", "q_proj", "embed_tokens", "lm_head"]
    model = trained(CAUSAL.from_pretrained(base, dtype=torch.float32), target_modules=targets)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    out = merged(base, tmp_path / "adapter", tmp_path / "out")
    found = CAUSAL.from_pretrained(out, dtype=torch.float32)(IDS).logits
    torch.testing.assert_close(found, model(IDS).logits, rtol=0, atol=1e-4)
    tower = {key: value.float() for key, value in weights.load(base).items() if ".visual." in key}
    assert tower
    weights.assert_same({key: weights.load(out)[key] for key in tower}, tower)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_an_adapter_of_the_model_without_its_head(tmp_path, family):
    base = save(family, tmp_path)
    model = trained(transformers.AutoModel.from_pretrained(base, dtype=torch.float32), target_modules=["down_proj"])
    model.save_pretrained(tmp_path / "adapter")
    out = merged(base, tmp_path / "adapter", tmp_path / "out")
    found = transformers.AutoModel.from_pretrained(out, dtype=torch.float32)(input_ids=IDS).last_hidden_state
    torch.testing.assert_close(found, model(input_ids=IDS).last_hidden_state, rtol=0, atol=1e-4)


@pytest.mark.parametrize("given", ["run", "run/checkpoint-1", "run/checkpoint-1/global_step1"])
def test_factors_that_zero_3_left_empty_come_from_its_shards(tmp_path, given):
    case = golden.unpack("field/zero3_lora", tmp_path)
    step = shutil.copytree(case / "checkpoint-1", tmp_path / "run/checkpoint-1")
    (step / "chat_template.jinja").write_text("{{ messages }}")
    out = merged(case / "base", tmp_path / given, tmp_path / "out")
    assert_expected(out, case)
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    weights.edit_config(step, "adapter_config.json", lora_alpha=99)
    with pytest.raises(reshard.InputError, match="--adapter, or one of its files, has changed"):
        merged(case / "base", tmp_path / given, out)


def test_empty_factors_with_no_shards_are_called_empty(tmp_path):
    case = golden.unpack("field/zero3_lora", tmp_path)
    shutil.rmtree(case / "checkpoint-1/global_step1")
    with pytest.raises(reshard.InputError, match=r"adapter_model\.safetensors are empty"):
        reshard.inspect(case / "base", adapter=case / "checkpoint-1")


@pytest.mark.parametrize("with_base", [False, True])
def test_fsdps_shards_bring_all_that_was_trained(tmp_path, with_base):
    base = tiny.save(tmp_path / "base", "qwen2")
    model = CAUSAL.from_pretrained(base, dtype=torch.float32)
    model = trained(model, target_modules=["q_proj"], bias="all", modules_to_save=["input_layernorm"])
    state = {key: value.data for key, value in model.named_parameters() if with_base or value.requires_grad}
    dcp.save({"model": state}, checkpoint_id=tmp_path / "step/pytorch_model_fsdp_0", no_dist=True)
    model.peft_config["default"].save_pretrained(tmp_path / "step")
    out = merged(base, tmp_path / "step", tmp_path / "out")
    torch.testing.assert_close(logits(out), model(IDS).logits, rtol=0, atol=1e-4)


def test_the_steps_of_an_adapters_run_are_listed_without_the_flag_of_the_base(tmp_path):
    case = golden.unpack("field/zero3_lora", tmp_path)
    for step in (1, 2):
        shutil.copytree(case / "checkpoint-1", tmp_path / f"run/checkpoint-{step}")
    with pytest.raises(reshard.InputError, match=r"'checkpoint-2', 'checkpoint-1'\. Give one of those folders\.$"):
        reshard.inspect(case / "base", adapter=tmp_path / "run")
