"""An edit keeps the optimizer state that still belongs to the weights, and otherwise needs --optimizer drop."""

import pytest
import torch

import reshard
from reshard import InputError
from tests.formats.megatron.optimizer import saved
from tests.formats.trainers import saves
from tests.support import golden

KINDS = ["fully_reshardable", "dp_reshardable"]


def run_of(kind, folder):
    return golden.unpack(f"v021_llama_tp2dp2_optim_{kind}", folder) / "torch_dist"


def state(run):
    return {key: value for key, value in saved.tensors(run).items() if key.startswith(saved.STATE)}


@pytest.mark.parametrize("kind", KINDS)
def test_the_layers_and_rows_that_are_kept_keep_their_state(kind, tmp_path):
    run = run_of(kind, tmp_path)
    reshard.convert(run, tmp_path / "whole", "megatron")
    result = reshard.convert(run, tmp_path / "cut", "megatron", layers="1", vocab_size=200)
    whole = state(tmp_path / "whole")
    found = state(tmp_path / "cut")
    assert found.keys() == whole.keys() and "optimizer state" not in result.dropped
    for key, value in whole.items():
        if ".layers." in key:
            assert torch.equal(found[key], value[1:2]), key
        else:
            assert torch.equal(found[key][:200], value[:200]), key


def test_a_wrong_master_weight_is_still_found_under_a_cut(tmp_path):
    run = run_of("dp_reshardable", tmp_path)
    saved.edit_chunk(run, ("decoder.layers.mlp.linear_fc2.weight", ""), (1, 0, 0), lambda chunk: chunk + 1)
    with pytest.raises(InputError, match="does not round to it"):
        reshard.convert(run, tmp_path / "out", "megatron", layers="1")


def test_new_rows_have_no_state(tmp_path):
    run = run_of("dp_reshardable", tmp_path)
    with pytest.raises(InputError, match=r"--vocab-size adds.*--optimizer drop"):
        reshard.convert(run, tmp_path / "out", "megatron", vocab_size=400, layers="1")
    result = reshard.convert(run, tmp_path / "out", "megatron", vocab_size=400, optimizer="drop")
    assert result.dropped["optimizer state"] and not reshard.inspect(tmp_path / "out").optimizer
    assert reshard.convert(run, tmp_path / "export", "hf", vocab_size=400).verify["ok"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_mean_has_no_state_whichever_source_has_some(order, tmp_path):
    run = run_of("fully_reshardable", tmp_path)
    reshard.convert(run, tmp_path / "bare", "megatron", optimizer="drop")
    sources = [run, tmp_path / "bare"][::order]
    with pytest.raises(InputError, match=r"not to the mean.*--optimizer drop"):
        reshard.average(sources, tmp_path / "out", "megatron")
    assert reshard.average(sources, tmp_path / "out", "megatron", optimizer="drop").dropped["optimizer state"]
    assert reshard.average(sources, tmp_path / "export", "hf").verify["ok"]


def test_filled_parts_have_no_state(tmp_path):
    base = saves.field("mtp_stale_copies", tmp_path) / "in"
    reshard.convert(base, tmp_path / "run", "megatron-legacy", mtp="drop")
    (rank_file,) = (tmp_path / "run").rglob("model_optim_rng.pt")
    torch.save({"state": torch.ones(1)}, rank_file.with_name("distrib_optim.pt"))
    torch.save(torch.load(rank_file, weights_only=False) | {"optimizer": {"optimizer": {}}}, rank_file)
    with pytest.raises(InputError, match=r"--fill-from adds.*--optimizer drop"):
        reshard.convert(tmp_path / "run", tmp_path / "out", "megatron", fill_from=base)
    assert reshard.convert(tmp_path / "run", tmp_path / "out", "megatron", fill_from=base, optimizer="drop").filled
