"""A norm that Megatron stores minus one, planted in a Llama and judged by torch."""

import pytest
import torch

import reshard
from reshard.formats.megatron import params
from reshard.run.mover import move
from tests.formats.megatron.optimizer import saved
from tests.support import golden, tiny, weights

OURS, HF, MEGATRON = "norm", "model.norm.weight", "decoder.final_layernorm.weight"
LOSSY = torch.linspace(-0.3, 0.45, 24).bfloat16()


@pytest.fixture(autouse=True)
def encoded(monkeypatch):
    monkeypatch.setattr(params.Params, "encodings", lambda self: {OURS: "minus_one"})


def llama(folder, norm=None):
    tiny.save(folder, "llama")
    return folder if norm is None else weights.edit(folder, lambda tensors: tensors[HF].copy_(norm))


def ranks(run):
    return weights.load_rank(weights.rank_files(run)["mp_rank_00"])["model"]


def rounding(result):
    return [warning for warning in result.warnings if "largest change" in warning]


def shifted(tensor, by, dtype=torch.bfloat16):
    return (tensor.float() + by).to(dtype)


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_values_that_fit_go_there_and_back_without_a_word(tmp_path, to):
    source = llama(tmp_path / "hf")
    there = reshard.convert(source, tmp_path / "mcore", to, tp=2)
    stored = (saved.tensors if to == "megatron" else ranks)(tmp_path / "mcore")[MEGATRON]
    assert weights.same_bits(stored, shifted(weights.load(source)[HF], -1))
    back = reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", source)
    assert rounding(there) == rounding(back) == []
    assert reshard.diff(source, tmp_path / "mcore").ok and reshard.diff(tmp_path / "mcore", source).ok


@pytest.mark.parametrize("verify", ["bytes", "none"])
def test_lost_bits_are_measured_and_named(tmp_path, verify):
    source, target = llama(tmp_path / "hf", LOSSY), tmp_path / "mcore"
    largest = (shifted(LOSSY, -1).double() + 1 - LOSSY.double()).abs().max().item()
    for _ in ("first", "again"):
        [warning] = rounding(reshard.convert(source, target, "megatron", verify=verify))
        assert f"store {OURS!r} in" in warning and f"{largest:.3g}, in {OURS}" in warning
    assert warning in weights.config(target, "reshard.json")["warnings"]
    assert reshard.verify(source, target).ok and reshard.verify(target, source).ok
    for pair in ((source, target), (target, source)):
        [different] = reshard.diff(*pair).different
        assert (different["tensor"], different["kind"], different["max_error"]) == (OURS, "rounding", largest)
    assert rounding(reshard.convert(source, tmp_path / "wide", "megatron", dtype="fp32")) == []


def test_small_trained_values_stay_exact_between_megatrons_and_are_rounded_for_hf(tmp_path):
    first, small = tmp_path / "first", (torch.linspace(-1, 1, 24) * torch.logspace(-12, -2, 24)).bfloat16()
    reshard.convert(llama(tmp_path / "hf"), first, "megatron-legacy")
    weights.edit_rank(weights.rank_files(first)["mp_rank_00"], lambda state: state["model"][MEGATRON].copy_(small))
    for dtype in ("keep", "fp32"):
        assert rounding(reshard.convert(first, tmp_path / dtype, "megatron", tp=2, dtype=dtype)) == []
        assert torch.equal(saved.tensors(tmp_path / dtype)[MEGATRON].float(), small.float())
        assert reshard.verify(first, tmp_path / dtype).ok
    assert rounding(reshard.convert(first, tmp_path / "out", "hf"))
    assert weights.same_bits(weights.load(tmp_path / "out")[HF], shifted(small, 1))
    assert reshard.verify(first, tmp_path / "out").ok and reshard.verify(tmp_path / "out", first).ok


def test_a_norm_that_was_not_shifted_fails_in_either_order(tmp_path):
    source, target = llama(tmp_path / "hf"), tmp_path / "mcore"
    reshard.convert(source, target, "megatron-legacy")
    plain = weights.load(source)[HF]
    weights.edit_rank(weights.rank_files(target)["mp_rank_00"], lambda state: state["model"][MEGATRON].copy_(plain))
    for pair in ((source, target), (target, source)):
        assert reshard.verify(*pair).first_mismatch["tensor"] == OURS


def test_the_read_back_still_judges_a_rounded_tensor(tmp_path, monkeypatch):
    view = move._view
    monkeypatch.setattr(move, "_view", lambda *args: view(*args)[:: -1 if args[2].tensor == OURS else 1])
    with pytest.raises(reshard.MismatchError, match=f"{OURS} differs"):
        reshard.convert(llama(tmp_path / "hf", LOSSY), tmp_path / "mcore", "megatron")


@pytest.mark.parametrize("source_is_encoded", [True, False])
def test_masters_follow_their_weight_and_moments_are_copied(tmp_path, monkeypatch, source_is_encoded):
    run = golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", tmp_path) / "torch_dist"
    if not source_is_encoded:
        held = iter([{}])  # the source is opened first
        monkeypatch.setattr(params.Params, "encodings", lambda *given: next(held, {OURS: "minus_one"}))
    before, by = saved.tensors(run), 0 if source_is_encoded else -1
    saved.convert(run, tmp_path / "kept", pp=2)
    after = saved.tensors(tmp_path / "kept")
    for role, shift in (("param", by), ("exp_avg", 0), ("exp_avg_sq", 0)):
        key = f"{saved.STATE}{role}.{MEGATRON}"
        assert torch.equal(after[key], before[key] + shift)
    saved.convert(tmp_path / "kept", tmp_path / "out", "hf", from_master=True)
    assert torch.equal(weights.load(tmp_path / "out")[HF], after[f"{saved.STATE}param.{MEGATRON}"] + 1)
