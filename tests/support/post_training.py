"""Load and judge the exports of post-training's outputs."""

import peft
import torch
import transformers
from safetensors.torch import load_file

from tests.support import tiny

CAUSAL = transformers.AutoModelForCausalLM
BY_TOKEN = transformers.AutoModelForTokenClassification
IDS = torch.arange(3, 19)[None]


def logits(folder, ids=IDS, kind=CAUSAL):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model(ids).logits.detach()


def assert_expected(out, case, kind=CAUSAL):
    wanted = load_file(case / "expected.safetensors")
    found = logits(out, wanted["input_ids"], kind)
    torch.testing.assert_close(found, wanted["logits"][..., : found.shape[-1]], rtol=0, atol=1e-4)
    return found


def adapted(folder, family, targets, **changes):
    model = tiny.build(family, **changes)
    model.save_pretrained(folder / "base")
    settings = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["o_proj"], target_parameters=targets, init_lora_weights=False
    )
    model = peft.get_peft_model(model, settings).eval()
    model.save_pretrained(folder / "adapter")
    return model
