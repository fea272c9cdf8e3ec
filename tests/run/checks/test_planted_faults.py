"""--verify bytes, verify and diff, each against planted faults."""

import json
import re
from pathlib import Path

import pytest
import torch

import reshard
from reshard.storage.local import LocalStore
from tests.support import golden, weights

EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w{}.weight"


@pytest.fixture
def mixtral(tmp_path):
    return golden.unpack("mixtral_tp2ep2", tmp_path)


@pytest.mark.parametrize(
    ("to", "path"),
    [("hf", "model.safetensors"), ("megatron", ".distcp"), ("megatron-legacy", "01_001/model_optim_rng.pt")],
)
def test_one_bit_flipped_on_the_way_to_the_store_is_never_published(mixtral, tmp_path, monkeypatch, to, path):
    """In the rank file, the bit is in a replica."""
    norm, real = weights.load(mixtral / "hf")["model.norm.weight"].view(torch.uint8).numpy().tobytes(), LocalStore.put

    def put(self, name, data):
        real(self, name, bytes(data).replace(norm, bytes([norm[0] ^ 1]) + norm[1:]) if name.endswith(path) else data)

    monkeypatch.setattr(LocalStore, "put", put)
    with pytest.raises(reshard.MismatchError, match="norm"):
        reshard.convert(mixtral / "hf", tmp_path / "out", to, **({} if to == "hf" else {"tp": 2, "ep": 2}))
    with pytest.raises(reshard.InputError):
        reshard.inspect(tmp_path / "out")


def test_the_manifest_has_the_same_digests_whatever_the_format(mixtral, tmp_path):
    manifests = []
    for number, (source, to, options) in enumerate(
        [("hf", "megatron", {"tp": 4}), ("legacy", "hf", {}), ("torch_dist", "megatron-legacy", {"dtype": "fp32"})]
    ):
        reshard.convert(mixtral / source, tmp_path / str(number), to, **options)
        manifests.append(json.loads((tmp_path / str(number) / "reshard.json").read_text()))
    first, second, cast = manifests
    assert (first["format_version"], first["digest_version"], first["verify"]["level"]) == (3, 1, "bytes")
    assert first["tensors"] == second["tensors"] != cast["tensors"]
    assert {n: t["digest"] for n, t in cast["changed_from"].items()} == {
        n: t["digest"] for n, t in first["tensors"].items()
    }


def test_checkpoints_by_other_writers_match_across_formats(mixtral):
    assert reshard.verify(mixtral / "legacy", mixtral / "torch_dist").ok
    assert reshard.diff(mixtral / "hf", mixtral / "legacy").ok


def test_swapped_experts_are_recognised(mixtral):
    def swap(tensors):
        for w in (1, 2, 3):
            a, b = EXPERT.format(1, w), EXPERT.format(3, w)
            tensors[a], tensors[b] = tensors[b], tensors[a]

    weights.edit(mixtral / "hf", swap)
    found = reshard.verify(mixtral / "torch_dist", mixtral / "hf")
    assert not found.ok
    assert (found.first_mismatch["layer"], found.first_mismatch["expert"]) == (1, 1)
    different = reshard.diff(mixtral / "legacy", mixtral / "hf").different
    assert len(different) == 6
    assert "expert 1 holds expert 3" in different[0]["message"]


def test_diff_measures_errors_as_torch_does(mixtral):
    before = weights.load(mixtral / "hf")[EXPERT.format(2, 2)].double()
    weights.edit(
        mixtral / "hf", lambda t: (t[EXPERT.format(2, 2)][5:].mul_(1.03), t["lm_head.weight"][0, 0].fill_(torch.nan))
    )
    error = weights.load(mixtral / "hf")[EXPERT.format(2, 2)].double() - before
    scaled, broken = reshard.diff(mixtral / "legacy", mixtral / "hf").different
    assert scaled["tensor"] == "layers.1.experts.2.down"
    assert scaled["max_error"] == error.abs().max()
    assert scaled["relative_error"] == pytest.approx(error.norm() / before.norm())
    assert (broken["tensor"], broken["max_error"], broken["values"]) == ("head", None, 1)


def test_diff_shows_rounding_and_missing_tensors(tmp_path):
    source = golden.unpack("te_deepseek_v3_tp2pp2ep2", tmp_path) / "hf"
    reshard.convert(source, tmp_path / "out", "hf", mtp="drop", dtype="fp8")
    found = reshard.diff(source, tmp_path / "out")
    assert not found.ok and not found.only_in_b
    assert "layers.2.mtp.proj" in found.only_in_a
    assert found.different and all(d["kind"] == "rounding" and 0 < d["relative_error"] < 0.05 for d in found.different)
    assert reshard.verify(source, tmp_path / "out").first_mismatch["kind"] == "missing"
    assert reshard.verify(source, tmp_path / "out", mtp="drop").ok


def test_verify_sees_a_wrong_replica_and_a_changed_config(mixtral):
    weights.edit_config(mixtral / "hf", rms_norm_eps=0.1)
    assert "norm_eps" in reshard.verify(mixtral / "hf", mixtral / "legacy").warnings[0]
    path = weights.rank_files(mixtral / "legacy")["mp_rank_01_001"]
    weights.edit_rank(path, lambda state: state["model"]["decoder.layers.0.mlp.router.weight"].neg_())
    assert reshard.verify(mixtral / "torch_dist", mixtral / "legacy").first_mismatch["kind"] == "replica"


def test_the_example_in_the_docs_runs(mixtral, monkeypatch, capsys):
    page = (Path(__file__).parents[3] / "docs/python-api.md").read_text()
    (mixtral / "hf").rename(mixtral / "model")
    monkeypatch.chdir(mixtral)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1])
    assert "--expert-model-parallel-size 2" in capsys.readouterr().out
