"""The judges themselves: each passes a right model, and fails one with a planted fault."""

import shutil

import peft
import pytest
import torch

import reshard
from tests.engines import process, reference
from tests.engines.inside import loopback
from tests.engines.verdict import FAILS, LOADS, MATCHES, WRONG
from tests.support import weights

NORM = "model.layers.1.post_attention_layernorm.weight"
MATRIX = "model.layers.1.self_attn.o_proj.weight"


def spoilt(twin, folder, change):
    shutil.copytree(twin, folder)
    weights.edit(folder, change)
    return folder


def test_a_right_model_matches(loader, wide):
    verdict = loader.judge(wide("qwen3_moe"))
    assert verdict.outcome == MATCHES, verdict
    assert verdict.error < 1e-5


def test_a_missing_key_is_noticed(loader, wide, tmp_path):
    verdict = loader.load(spoilt(wide("qwen3_moe"), tmp_path / "hf", lambda tensors: tensors.pop(NORM)))
    assert verdict.outcome in (WRONG, FAILS)
    assert [name.split()[0] for name in verdict.unfilled] == [NORM], verdict


def test_a_missing_part_of_a_joined_matrix_is_noticed(engine, wide, tmp_path):
    key = "model.layers.1.self_attn.k_proj.weight"
    verdict = engine.load(spoilt(wide("qwen3_moe"), tmp_path / "hf", lambda tensors: tensors.pop(key)))
    assert verdict.outcome in (WRONG, FAILS)
    assert verdict.unfilled == ("model.layers.1.self_attn.qkv_proj.weight (25%)",), verdict


def test_an_unread_key_is_noticed(loader, wide, tmp_path):
    key = "model.layers.1.self_attn.o_proj.bias"  # the engines skip it without a word
    folder = spoilt(wide("qwen3_moe"), tmp_path / "hf", lambda tensors: tensors.update({key: tensors[NORM].clone()}))
    verdict = loader.load(folder)
    assert verdict.outcome == WRONG, verdict
    assert verdict.unread == (key,)


def test_a_wrong_weight_is_noticed(loader, wide, tmp_path):
    twin = wide("qwen3_moe")
    verdict = loader.judge(spoilt(twin, tmp_path / "hf", lambda tensors: tensors[MATRIX][0].neg_()), against=twin)
    assert verdict.outcome == WRONG, verdict
    assert not verdict.unread and not verdict.unfilled


def test_an_unfilled_scale_is_noticed(loader, wide, tmp_path):
    reshard.convert(wide("qwen3"), tmp_path / "fp8", "hf", dtype="fp8")
    reshard.convert(tmp_path / "fp8", tmp_path / "plain", "hf", dtype="fp32")
    control = loader.judge(tmp_path / "fp8", against=tmp_path / "plain")
    assert control.outcome == MATCHES, control

    folder = spoilt(tmp_path / "fp8", tmp_path / "hf", lambda tensors: tensors.pop(f"{MATRIX}_scale_inv"))
    verdict = loader.judge(folder, against=tmp_path / "plain")
    assert verdict.outcome in (WRONG, FAILS), verdict


def test_the_draft_model_is_loaded_strictly(vllm, wide, tmp_path):
    twin = wide("glm4_moe", num_nextn_predict_layers=1)
    control = vllm.load_parts(twin)
    assert control.outcome == LOADS, control

    key = "model.layers.2.self_attn.k_proj.weight"
    verdict = vllm.load_parts(spoilt(twin, tmp_path / "hf", lambda tensors: tensors.pop(key)))
    assert verdict.outcome == FAILS, verdict
    assert "mtp_block.self_attn.qkv_proj" in verdict.failure


def test_the_tower_is_loaded_strictly(vllm, wide, tmp_path):
    twin = wide("qwen3_5")
    control = vllm.load_parts(twin)
    assert control.outcome == LOADS, control

    key = "model.visual.blocks.0.norm1.weight"
    verdict = vllm.load_parts(spoilt(twin, tmp_path / "hf", lambda tensors: tensors.pop(key)))
    assert verdict.outcome in (WRONG, FAILS)
    assert [name.split()[0] for name in verdict.unfilled] == ["visual.blocks.0.norm1.weight"], verdict


def test_an_adapter_is_applied(vllm, wide, tmp_path):
    base = wide("qwen3")
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(reference.load(base)[0], settings)
    adapted.save_pretrained(tmp_path / "peft")
    verdict = vllm.judge(base, lora=tmp_path / "peft", against=reference.forward(adapted))
    assert verdict.outcome == MATCHES, verdict
    assert vllm.judge(base, lora=tmp_path / "peft", against=base).outcome == WRONG


def test_the_guard_refuses_all_but_loopback(monkeypatch):
    """The hook is called as a function. No socket is opened."""
    monkeypatch.setattr(loopback, "REFUSED", [])
    loopback.audit("socket.connect", (None, ("127.0.0.1", 80)))
    loopback.audit("socket.connect", (None, "/run/socket"))
    with pytest.raises(PermissionError):
        loopback.audit("socket.getaddrinfo", ("elsewhere.invalid", 80))
    assert loopback.REFUSED == ["elsewhere.invalid"]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_without_the_engines_a_test_is_skipped_but_fails_in_ci(ci, outcome, monkeypatch, tmp_path):
    monkeypatch.setattr(process, "PYTHON", tmp_path / "python")
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome, match="scripts/install-engines"):
        process.require_installed()
