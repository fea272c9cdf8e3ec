"""Every command takes every 2026 family."""

import peft
import pytest
import torch
import transformers

import reshard
from tests.frontier import peers
from tests.support import weights


@pytest.fixture(params=peers.TWINS)
def folder(request, tmp_path):
    return peers.unpack(request.param, tmp_path)


def test_a_peers_save_is_inspected_compared_and_verified(folder):
    saved, twin = folder / "torch_dist", folder / "hf"
    found = reshard.inspect(saved, like=twin)
    assert (found.family, found.parameters) == (weights.config(twin)["model_type"], reshard.inspect(twin).parameters)
    assert reshard.verify(twin, saved, like=twin).ok
    assert reshard.diff(twin, saved, like=twin).ok
    weights.edit(twin, lambda tensors: tensors[min(tensors)].view(-1)[:1].add_(1))
    assert not reshard.verify(twin, saved, like=twin).ok
    assert not reshard.diff(twin, saved, like=twin).ok


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_another_layout_holds_the_same_model(folder, tmp_path, to):
    layout = {"tp": 4, "pp": 2, "first_stage_layers": 1, "ep": 2, "etp": 2}
    reshard.convert(folder / "torch_dist", tmp_path / "other", to, like=folder / "hf", **layout)
    reshard.convert(tmp_path / "other", tmp_path / "out", "hf")
    peers.assert_same_values(tmp_path / "out", folder / "hf")


def test_mtp_layers_can_be_dropped(folder, tmp_path):
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", like=folder / "hf", mtp="drop")
    twin = weights.load(folder / "hf")
    peers.assert_same_values(tmp_path / "out", {key: twin[key] for key in twin if not key.startswith("mtp.")})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merged_adapter_computes_what_peft_computes(folder, tmp_path):
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=torch.float32), torch.arange(16)
    linears = [name for name, module in model.model.named_modules() if type(module) is torch.nn.Linear]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, target_modules=linears))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data.normal_(0, 0.2)
    model.save_pretrained(tmp_path / "lora")
    reshard.convert(folder / "hf", tmp_path / "mcore", "megatron", tp=2, adapter=tmp_path / "lora", dtype="fp32")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    with torch.no_grad():
        assert (merged(ids[None]).logits - model.eval()(ids[None]).logits).abs().max() < 1e-4
