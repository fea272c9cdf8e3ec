"""--to peft, for every family: transformers gives the names, and PEFT's own load and logits judge."""

import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import reshard
from reshard.families import registry
from reshard.formats.peft import in_memory
from reshard.sources.open import SourceSpec
from tests.formats.peft.bases import save
from tests.support import tiny, weights

IDS = torch.arange(3, 23)[None]
# These have custom code, or no language model.
UNSHOWN = {"kimi_k2", "kimi_k3", "internvl_chat", "internvl_vision", "intern_vit_6b"}
UNSHOWN |= {"bailing_moe", "bailing_moe_v2", "bailing_hybrid", "mimo_v2", "step3p5"}  # custom code too
# Here PEFT cannot wrap an expert's parameters, or reshard refuses the way that it does.
NO_EXPERTS = {"llama4"}


def load(base):
    has_tower = "vision_config" in weights.config(base)
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return auto.from_pretrained(base, dtype=torch.float32, experts_implementation="eager")


def train(model, folder, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) / 8)
    model.save_pretrained(folder)
    return model(input_ids=IDS, use_cache=False).logits.detach()


def by_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = peft.PeftModel.from_pretrained(load(base), adapter)
    return model(input_ids=IDS, use_cache=False).logits.detach()


def linear_layers(model, family):
    skipped = ("lm_head", "wqkv")
    if family == "kimi_k25":  # transformers splits these as it loads
        skipped += (".attn.q_proj", ".attn.k_proj", ".attn.v_proj")
    if family == "step3p7":  # and these, in its tower of one layer
        skipped += tuple(f"vision_model.layers.0.self_attn.{part}_proj" for part in "qkv")
    if family == "inkling2":  # PEFT renames these as it loads, and so misses them even in its own save
        skipped += ("sconv.weight_proj",)
    if family == "nemotron_h":  # PEFT refuses a Mamba layer's
        skipped += ("out_proj",)
    named = model.named_modules()
    return [name for name, module in named if type(module) is torch.nn.Linear and not name.endswith(skipped)]


def test_every_family_is_shown_or_refused():
    known = {family.model_type for family in registry.BUILT_IN} | registry.MULTIMODAL.keys()
    assert known - UNSHOWN == in_memory.SHOWN


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", sorted(in_memory.SHOWN))
def test_peft_finds_every_name(family, tmp_path):
    base = save(family, tmp_path)
    model = load(base)
    description = SourceSpec(base).open().model
    assert description.family.model_type == family
    assert {entry.key for entry in in_memory.parameters(description)} - {""} <= model.state_dict().keys()

    experts = [name for name, value in model.named_parameters() if value.ndim == 3 and "experts" in name]
    settings = {
        "target_modules": linear_layers(model, family),
        "target_parameters": None if family in NO_EXPERTS else experts or None,
    }
    wanted = train(model, tmp_path / "adapter", **settings)
    reshard.convert(base, tmp_path / "out", "peft", adapter=tmp_path / "adapter", loader="transformers")
    saved = [load_file(tmp_path / name / "adapter_model.safetensors").keys() for name in ("out", "adapter")]
    assert saved[0] == saved[1]
    torch.testing.assert_close(by_peft(base, tmp_path / "out"), wanted, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"target_modules": ["q_proj"], "bias": "all"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen2", {"target_modules": ["embed_tokens", "v_proj"], "ensure_weight_tying": True}),
        ("qwen2", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}),
        ("deepseek_v4", {"target_modules": ["q_a_proj"], "modules_to_save": ["embed_tokens", "attn_hc", "kv_norm"]}),
        ("nemotron_h", {"target_modules": ["embeddings", "q_proj"], "modules_to_save": ["norm_f"]}),
    ],
)
def test_tensors_that_are_saved_whole(family, settings, tmp_path):
    base = save(family, tmp_path)
    wanted = train(load(base), tmp_path / "adapter", **settings)
    reshard.convert(base, tmp_path / "out", "peft", adapter=tmp_path / "adapter", loader="transformers")
    torch.testing.assert_close(by_peft(base, tmp_path / "out"), wanted, rtol=0, atol=1e-4)
    reshard.convert(base, tmp_path / "merged", "hf", adapter=tmp_path / "adapter", dtype="fp32")
    torch.testing.assert_close(load(tmp_path / "merged")(IDS, use_cache=False).logits, wanted, rtol=0, atol=1e-4)


def test_a_family_whose_names_are_not_shown_is_refused(tmp_path):
    base = tiny.save(tmp_path / "base", "deepseek_v3")
    train(load(base), tmp_path / "adapter", target_modules=["o_proj"])
    weights.edit_config(base, model_type="kimi_k2")
    with pytest.raises(reshard.InputError, match="which names PEFT looks for in this kimi_k2"):
        reshard.convert(base, tmp_path / "out", "peft", adapter=tmp_path / "adapter")
    assert reshard.convert(base, tmp_path / "out", "hf", adapter=tmp_path / "adapter").verify["ok"]
