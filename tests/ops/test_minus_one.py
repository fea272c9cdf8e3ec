"""A norm that Megatron stores minus one, planted in a Llama and judged by torch."""

import pytest
import torch

import reshard
from reshard.formats.megatron import minus_one, params
from reshard.run.mover import move
from tests.formats.megatron.optimizer import saved
from tests.support import golden, tiny, weights

OURS, HF, MEGATRON = "norm", "model.norm.weight", "decoder.final_layernorm.weight"
LOSSY = torch.linspace(-0.3, 0.45, 24).bfloat16()
SMALL = (torch.linspace(-1, 1, 24) * torch.logspace(-12, -2, 24)).bfloat16()


@pytest.fixture(autouse=True)
def encoded(monkeypatch):
    monkeypatch.setattr(params.Params, "encodings", lambda self: {OURS: "minus_one"})


def llama(folder, norm=None):
    tiny.save(folder, "llama")
    return folder if norm is None else weights.edit(folder, lambda tensors: tensors[HF].copy_(norm))


def ranks(run):
    return weights.load_rank(weights.rank_files(run)["mp_rank_00"])["model"]


def shifted(tensor, by, dtype=torch.bfloat16):
    return (tensor.float() + by).to(dtype)


def as_trained(folder, norm):
    """Rank files as a run in bf16 saves them: with the norm in that type, and nothing of ours."""

    def change(state):
        state["model"][MEGATRON] = norm
        state.pop(minus_one.RECORDED, None)

    reshard.convert(llama(folder.with_name("hf")), folder, "megatron-legacy")
    weights.edit_rank(weights.rank_files(folder)["mp_rank_00"], change)
    return folder


@pytest.mark.parametrize("dtype", ["keep", "bf16"])
@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_values_that_bf16_would_round_go_there_and_back_bit_for_bit(tmp_path, to, dtype):
    source = llama(tmp_path / "hf", LOSSY)
    assert not torch.equal(shifted(shifted(LOSSY, -1), 1), LOSSY)
    reshard.convert(source, tmp_path / "mcore", to, tp=2, dtype=dtype)
    stored = (saved.tensors if to == "megatron" else ranks)(tmp_path / "mcore")[MEGATRON]
    assert weights.same_bits(stored, shifted(LOSSY, -1, torch.float32))
    reshard.convert(tmp_path / "mcore", tmp_path / "moved", "megatron", pp=2, dtype=dtype)
    reshard.convert(tmp_path / "moved", tmp_path / "out", "hf", dtype=dtype)
    weights.assert_same(tmp_path / "out", source)
    assert reshard.diff(source, tmp_path / "mcore").ok and reshard.diff(tmp_path / "mcore", source).ok


def test_values_that_bf16_holds_in_both_forms_stay_in_bf16(tmp_path):
    exact = torch.linspace(0.5, 1.5, 24).bfloat16()
    source = llama(tmp_path / "hf", exact)
    planned = reshard.plan(source, "megatron-legacy")
    assert reshard.convert(source, tmp_path / "mcore", "megatron-legacy").write_bytes == planned.write_bytes
    assert weights.same_bits(ranks(tmp_path / "mcore")[MEGATRON], shifted(exact, -1))
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", source)


def test_a_norm_that_came_in_fp32_goes_back_in_fp32(tmp_path):
    source = weights.edit(llama(tmp_path / "hf"), lambda tensors: tensors.update({HF: LOSSY.float()}))
    reshard.convert(source, tmp_path / "mcore", "megatron")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", source)


def test_what_fp32_loses_is_far_below_the_rounding_of_bf16(tmp_path):
    reshard.convert(llama(tmp_path / "hf", SMALL), tmp_path / "mcore", "megatron")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    assert (weights.load(tmp_path / "out")[HF].double() - SMALL.double()).abs().max() <= 2**-24


def test_a_norm_that_an_earlier_release_rounded_still_verifies(tmp_path):
    run = as_trained(tmp_path / "run", shifted(LOSSY, -1))
    source = llama(tmp_path / "source", LOSSY)
    assert reshard.verify(source, run).ok and reshard.verify(run, source).ok
    [different] = reshard.diff(source, run).different
    assert (different["tensor"], different["kind"]) == (OURS, "rounding")


@pytest.mark.parametrize("dtype", ["keep", "bf16", "fp32"])
def test_small_trained_values_are_copied_between_megatrons_and_widened_for_hf(tmp_path, dtype):
    run = as_trained(tmp_path / "run", SMALL)
    reshard.convert(run, tmp_path / "moved", "megatron", tp=2, dtype=dtype)
    assert weights.same_bits(saved.tensors(tmp_path / "moved")[MEGATRON], SMALL.float() if dtype == "fp32" else SMALL)
    assert reshard.verify(run, tmp_path / "moved").ok
    reshard.convert(run, tmp_path / "out", "hf", dtype=dtype)
    assert weights.same_bits(weights.load(tmp_path / "out")[HF], shifted(SMALL, 1, torch.float32))
    assert reshard.verify(run, tmp_path / "out").ok and reshard.verify(tmp_path / "out", run).ok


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
