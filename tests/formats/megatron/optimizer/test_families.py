"""Megatron-LM starts each peer's family from our flags alone, and saves it. What it saved is then judged three ways."""

import functools

import pytest
import torch

import reshard
from reshard.forward.driver.check import check
from tests.formats.megatron.optimizer import saved
from tests.forward.helpers import open_side
from tests.forward.installs import group_with, overlay
from tests.support import peers, weights

pytestmark = pytest.mark.slow
CUT = {"tp": 2, "ep": 2, "etp": 1}
JOBS = {
    "bridge_qwen3_next": CUT | {"loader": "bridge"},
    "bridge_qwen3_5_moe_text": CUT | {"loader": "bridge"},
    "bridge_qwen3_5_moe_text as gpt": CUT | {"loader": "megatron"},
    "bridge_glm_moe_dsa": CUT,
    "bridge_glm_moe_dsa training its indexers": {"ep": 2},
    "swift_deepseek_v32": CUT | {"loader": "megatron"},
    "bridge_glm4_moe_lite": CUT,
    "bridge_hy_v3": CUT,
    "bridge_deepseek_v4": {"ep": 2},
    "bridge_deepseek_v4 in stages": {"pp": 2},
    "bridge_nemotron_h": CUT,
    "bridge_nemotron_h in stages": {"pp": 2},
}


def _unequal_scales(tensors):
    """State that names no parameter is proved by its weights, and V4's twin has equal ones of one element."""
    for number, key in enumerate(key for key in tensors if "hc_" in key and key.endswith("_scale")):
        tensors[key][:] = 0.5 + (3 * number + torch.arange(len(tensors[key]))) / 64


def _in_bf16(folder):
    return {key: tensor.bfloat16() for key, tensor in weights.load(folder).items()}


@pytest.fixture(scope="module")
def saves(te, tmp_path_factory):
    @functools.cache
    def run(job):
        folder = peers.unpack(job.split()[0], tmp_path_factory.mktemp("saves"))
        weights.edit(folder / "hf", _unequal_scales)
        saved.convert(folder / "hf", folder / "seed", **JOBS[job])
        flags = [*reshard.args(folder / "seed").flags, "--finetune", "--use-distributed-optimizer"]
        flags += ["--dsa-kernel-backend", "none"]  # V4's default needs a GPU
        flags += ["--dsa-indexer-loss-coeff", "0.01"] * job.endswith("its indexers")
        actions = [("save", form, folder / form) for form in ("default", "fully_reshardable", "ranks")]
        te.run(2, flags, ("invent",), *actions)
        return folder

    return run


@pytest.fixture(scope="module")
def newest():
    with group_with(overlay("megatron-newest")) as ranks:
        yield ranks


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.sample("bridge_glm_moe_dsa", "bridge_deepseek_v4")
def test_it_loaded_every_weight(job, saves, tmp_path):
    folder = saves(job)
    saved.convert(folder / "ranks", tmp_path / "weights", "hf", like=folder / "hf")
    peers.assert_same_values(tmp_path / "weights", folder / "hf")
    # An invented master rounds to its weight. No --dtype rounds those that the family keeps in fp32, so the test does.
    saved.convert(folder / "ranks", tmp_path / "masters", "hf", like=folder / "hf", from_master=True, dtype="bf16")
    peers.assert_same_values(_in_bf16(tmp_path / "masters"), _in_bf16(folder / "hf"))


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.sample("bridge_glm_moe_dsa")
def test_the_model_that_the_flags_describe_computes_what_the_twin_does(job, saves, newest):
    folder = saves(job)
    sides = open_side(folder / "hf"), open_side(folder / "default", like=folder / "hf")
    assert [found["message"] for found in check(newest, *sides, "fp32", None, print)["mismatches"]] == []


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.sample("bridge_glm_moe_dsa", "bridge_deepseek_v4")
def test_its_flat_buffers_give_the_state_that_it_saved_by_name(job, saves, tmp_path):
    folder = saves(job)
    for form in ("default", "ranks"):
        saved.convert(folder / form, tmp_path / form, like=folder / "hf", loader=JOBS[job].get("loader"))
        saved.assert_same_state(
            tmp_path / form, folder / "fully_reshardable", reshard.inspect(folder / "hf").vocab_size
        )


@pytest.mark.parametrize("job", ["bridge_glm_moe_dsa", "bridge_glm_moe_dsa training its indexers", "bridge_nemotron_h"])
@pytest.mark.sample("bridge_glm_moe_dsa")
def test_it_resumes_from_our_output_at_another_layout(job, saves, te, tmp_path):
    folder = saves(job)
    saved.convert(folder / "default", tmp_path / "out", like=folder / "hf")
    te.run(1, reshard.args(tmp_path / "out").flags, ("save", "fully_reshardable", tmp_path / "again"))
    saved.assert_same_state(tmp_path / "again", folder / "fully_reshardable", reshard.inspect(folder / "hf").vocab_size)


def test_the_state_of_a_family_that_only_a_peer_builds_is_refused_by_name(tmp_path):
    folder = peers.unpack("bridge_minimax_m2", tmp_path)
    for path in folder.glob("legacy/*/*/model_optim_rng.pt"):
        path.with_name("distrib_optim.pt").write_bytes(b"state")
    with pytest.raises(reshard.InputError, match=r"minimax_m2 from modules of its own.*--optimizer drop"):
        saved.convert(folder / "legacy", tmp_path / "out", like=folder / "hf")
