"""Gated DeltaNet, gated attention and zero-centred norms, from the checkpoint that Megatron Bridge wrote."""

import contextlib

import pytest
import torch

import reshard
from reshard.api import _forward
from reshard.errors import InputError
from tests.forward.helpers import Limited, convert, edit, edit_rank, located, open_side
from tests.support import golden

pytestmark = pytest.mark.slow
DELTANET, ATTENTION = "decoder.layers.1.self_attention.", "decoder.layers.2.self_attention."


@pytest.fixture
def root(tmp_path):
    return golden.unpack("frontier/bridge_qwen3_next", tmp_path)


@pytest.mark.parametrize(("form", "ranks"), [("torch_dist", 2), ("legacy", 2), ("legacy", 1)])
def test_bridges_checkpoint_matches_its_twin(form, ranks, root, run, group):
    result = run(root / "hf", open_side(root / form, like=root / "hf"), on=Limited(group, cpus=ranks / 8))
    assert (located(result), result["world_size"]) == (None, ranks)
    assert result["whole_model"]["all"]["max_error"] < 1e-4
    assert [row["layer"] for row in result["modules"] if row["module"] == "linear_attention"] == [0, 1]


def test_a_pipeline_with_tp_and_ep_in_bf16(root, run, tmp_path):
    target = convert(root / "hf", tmp_path / "out", "megatron-legacy", tp=2, pp=2, ep=2, etp=1, first_stage_layers=1)
    result = run(root / "hf", target, "bf16")
    assert (located(result), result["world_size"]) == (None, 4)


def swapped_sections(model):
    """A rank has 10 rows of query, 10 of key, 28 of value, 28 of z, 4 of beta and 4 of alpha."""
    weight = model[f"{DELTANET}in_proj.weight"]
    weight[-8:] = weight[-8:].roll(4, 0)


def reversed_taps(model):
    model[f"{DELTANET}conv1d.weight"] = model[f"{DELTANET}conv1d.weight"].flip(-1)


def norm_not_shifted(model):
    model[f"{DELTANET}out_norm.weight"] += 1


def gates_in_transformers_order(model):
    """Query, gate, query, gate, where Megatron has both queries and then both gates."""
    heads = model[f"{ATTENTION}linear_qkv.weight"].unflatten(0, (6, -1))
    heads[[1, 2]] = heads[[2, 1]]


def gates_too_large(model):
    model[f"{ATTENTION}linear_qkv.weight"].unflatten(0, (6, -1))[2:4] *= 1.03


@pytest.mark.parametrize(
    ("fault", "layer", "module"),
    [
        *[(fault, 1, "linear_attention") for fault in (swapped_sections, reversed_taps, norm_not_shifted)],
        *[(fault, 2, "attention") for fault in (gates_in_transformers_order, gates_too_large)],
    ],
)
def test_a_planted_fault_is_located(fault, layer, module, root, run):
    side = open_side(root / "legacy", like=root / "hf")
    for rank in ("00_000", "01_001"):
        edit_rank(root / "legacy", rank, fault)
    result = run(root / "hf", side)
    assert located(result) == (layer, module, None)
    assert [mismatch["module"] for mismatch in result["mismatches"]] == [module, "logits"]


def test_a_shifted_norm_loses_no_bits_and_a_wrong_one_fails(root, run, tmp_path):
    name = "model.layers.1.linear_attn.norm.weight"
    source = edit(root / "hf", lambda tensors: tensors[name].copy_(torch.linspace(0.03, 0.4, 7)))
    target = convert(source, tmp_path / "out", loader="megatron")
    result = run(source, target)
    assert located(result) is None
    assert max(row["error"] for row in result["modules"]) < 1e-5
    edit(source, lambda tensors: tensors[name].mul_(1.05))
    assert located(run(source, target)) == (1, "linear_attention", None)


def test_a_release_that_is_too_old_is_refused_with_nothing_written(root, group, monkeypatch, tmp_path):
    monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(group))
    with pytest.raises(InputError, match=r"0\.16\.1 is too old to run gated attention on more TP .* Install 0\.17"):
        reshard.convert(
            root / "hf", tmp_path / "out", "megatron", loader="megatron", tp=4, verify="forward", executor="local"
        )
    assert not (tmp_path / "out").exists()
