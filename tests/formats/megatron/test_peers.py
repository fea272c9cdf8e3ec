"""The peers' own checkpoints judge each direction by itself."""

import re

import pytest
import torch

import reshard
from tests.support import peers, weights

NAMES = [*peers.NAMES, *peers.WITH_MTP]
BRIDGE = [name for name in NAMES if peers.loader(name) == "bridge"]


@pytest.mark.parametrize(
    ("name", "kind"), [(name, "torch_dist") for name in NAMES] + [(name, "legacy") for name in BRIDGE]
)
def test_exports_to_its_twin(tmp_path, name, kind):
    folder = peers.unpack(name, tmp_path)
    result = reshard.convert(
        folder / kind, tmp_path / "out", "hf", like=folder / "hf", accept=peers.TO_HF.get(name, [])
    )
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert peers.unexpected(result) == []


@pytest.mark.parametrize("name", BRIDGE)
def test_a_config_made_from_the_run_config_gives_the_recorded_logits(tmp_path, name):
    folder = peers.unpack(name, tmp_path)
    result = reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", accept=peers.TO_HF.get(name, []))
    assert peers.unexpected(result, "config was made from") == []
    assert weights.config(tmp_path / "out")["model_type"] == weights.config(folder / "hf")["model_type"]
    peers.assert_same_values(*map(_unfused, (tmp_path / "out", folder / "hf")))
    expected = weights.load(folder)
    with torch.no_grad():
        assert (peers.model(tmp_path / "out")(expected["input_ids"]).logits - expected["logits"]).abs().max() < 1e-4


def _unfused(folder):
    """Only a config, or a release's headers, say how an MTP layer's experts and an n-gram table are split."""
    return {
        key: value for key, value in weights.load(folder).items() if not re.search(r"^mtp.*mlp.experts|shard_", key)
    }


def _fixed(tensors):
    """Without those that the twin lacks and Bridge draws at random."""
    return {key: value for key, value in tensors.items() if not re.search(r"language_model.mtp.*mapping_proj", key)}


@pytest.mark.parametrize("name", NAMES)
def test_torch_dist_has_what_the_peer_wrote(tmp_path, name):
    folder = peers.unpack(name, tmp_path)
    options = {"vocab_multiple": 1, "loader": peers.loader(name), **peers.layout(folder)}
    reshard.convert(folder / "hf", tmp_path / "out", "megatron", accept=peers.TO_MEGATRON.get(name, []), **options)
    ours, theirs = peers.tensors(tmp_path / "out"), peers.tensors(folder / "torch_dist")
    assert theirs.keys() - ours.keys() == set()
    # The local spec's names for the norms point at the same bytes.
    assert [
        key for key in ours.keys() - theirs.keys() if not key.endswith(("_layernorm.weight", "layer_norm_weight"))
    ] == []
    peers.assert_same_values(*(_fixed({key: side[key] for key in theirs}) for side in (ours, theirs)))
    states = {key for key in peers.index(folder / "torch_dist") if "._extra_state" in key and ".experts." not in key}
    assert states - peers.index(tmp_path / "out").keys() == set()


@pytest.mark.parametrize("name", BRIDGE)
def test_rank_files_equal_the_peers(tmp_path, name):
    folder = peers.unpack(name, tmp_path)
    options = {"vocab_multiple": 1, "loader": "bridge", **peers.layout(folder)}
    reshard.convert(
        folder / "hf", tmp_path / "out", "megatron-legacy", accept=peers.TO_MEGATRON.get(name, []), **options
    )
    ours, theirs = weights.rank_files(tmp_path / "out"), weights.rank_files(folder / "legacy")
    assert ours.keys() == theirs.keys()
    for rank in ours:
        found, wanted = (weights.load_rank(side[rank])["model"] for side in (ours, theirs))
        assert found.keys() == wanted.keys()
        peers.assert_same_values(
            *(_fixed({k: v for k, v in side.items() if "_extra" not in k}) for side in (found, wanted))
        )
