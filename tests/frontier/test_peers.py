"""The peers' own checkpoints judge each direction by itself."""

import pytest
import torch
import transformers

import reshard
from tests.frontier import peers
from tests.support import weights


@pytest.mark.parametrize(
    ("name", "kind"), [(name, "torch_dist") for name in peers.NAMES] + [(name, "legacy") for name in peers.BRIDGE]
)
def test_exports_to_its_twin(tmp_path, name, kind):
    folder = peers.unpack(name, tmp_path)
    result = reshard.convert(folder / kind, tmp_path / "out", "hf", like=folder / "hf")
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert result.warnings == []


@pytest.mark.parametrize("name", peers.BRIDGE)
def test_a_config_made_from_the_run_config_gives_the_recorded_logits(tmp_path, name):
    folder = peers.unpack(name, tmp_path)
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf")
    expected = weights.load(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    with torch.no_grad():
        assert (model(expected["input_ids"]).logits - expected["logits"]).abs().max() < 1e-4


@pytest.mark.parametrize("name", peers.BRIDGE)
def test_torch_dist_has_what_the_peer_wrote(tmp_path, name):
    folder = peers.unpack(name, tmp_path)
    reshard.convert(folder / "hf", tmp_path / "out", "megatron", vocab_multiple=1, **peers.layout(folder))
    peers.assert_same_values(peers.tensors(tmp_path / "out"), peers.tensors(folder / "torch_dist"))
    states = {key for key in peers.index(folder / "torch_dist") if "._extra_state" in key and ".experts." not in key}
    assert states - peers.index(tmp_path / "out").keys() == set()


@pytest.mark.parametrize("name", peers.BRIDGE)
def test_rank_files_equal_the_peers(tmp_path, name):
    folder = peers.unpack(name, tmp_path)
    options = {"vocab_multiple": 1, "mtp_module": "mtp_model_layer", **peers.layout(folder)}
    reshard.convert(folder / "hf", tmp_path / "out", "megatron-legacy", **options)
    ours, theirs = weights.rank_files(tmp_path / "out"), weights.rank_files(folder / "legacy")
    assert ours.keys() == theirs.keys()
    for rank in ours:
        found, wanted = (weights.load_rank(side[rank])["model"] for side in (ours, theirs))
        assert found.keys() == wanted.keys()
        peers.assert_same_values(*({k: v for k, v in side.items() if "_extra" not in k} for side in (found, wanted)))
