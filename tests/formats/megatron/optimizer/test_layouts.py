"""One job saves its state in every form. From each, we must get the tensors that Megatron itself saved by name."""

import functools
import shutil

import pytest
import torch

import reshard
from tests.formats.megatron.optimizer import saved
from tests.open.comparing import refusal_of_both
from tests.oracle import reference
from tests.support import weights

pytestmark = pytest.mark.slow

DISTRIBUTED = "--use-distributed-optimizer"
BUCKETS = f"{DISTRIBUTED} --overlap-grad-reduce --ddp-bucket-size 3000"
FOUR = {"num_hidden_layers": 4}
# Name: layer spec, family, changes to its config, ranks, layout, flags.
JOBS = {
    "tied, VPP, buckets": ("local", "qwen2", FOUR, 4, {"pp": 2, "vpp": 2}, BUCKETS),
    "latent, ETP": ("local", "deepseek_v3", {}, 2, {"tp": 2, "ep": 2, "etp": 1}, DISTRIBUTED),
    "not distributed": ("local", "qwen2_moe", {"shared_expert_intermediate_size": 40}, 2, {"ep": 2}, ""),
    "MTP, PP, EP": ("te", "deepseek_v3", {"mtp": 1}, 4, {"pp": 2, "ep": 2}, DISTRIBUTED),
    "biases, sinks, TP": ("te", "gpt_oss", {}, 2, {"tp": 2, "ep": 2, "etp": 1}, BUCKETS),
    "sequential, EP 1": ("te", "glm4_moe", {}, 2, {"tp": 2}, f"{DISTRIBUTED} --no-moe-grouped-gemm"),
}


@pytest.fixture(scope="module")
def saves(request, tmp_path_factory):
    @functools.cache
    def run(job):
        spec, family, changes, world, layout, flags = JOBS[job]
        folder = tmp_path_factory.mktemp("saves")
        reference.make(folder / "hf", family, **changes)
        saved.convert(folder / "hf", folder / "seed", **layout)
        flags = [*reshard.args(folder / "seed").flags, "--finetune", *flags.split()]
        actions = [("save", form, folder / form) for form in ("default", "fully_reshardable", "ranks")]
        request.getfixturevalue(spec).run(world, flags, ("invent",), *actions)
        return folder

    return run


@pytest.mark.parametrize("form", ["default", "fully_reshardable", "ranks"])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.sample(
    "tied, VPP, buckets-default",
    "tied, VPP, buckets-fully_reshardable",
    "tied, VPP, buckets-ranks",
    "sequential, EP 1-default",
    "sequential, EP 1-fully_reshardable",
    "sequential, EP 1-ranks",
)
def test_every_form_gives_the_state_that_megatron_saved_by_name(job, form, saves, tmp_path):
    folder = saves(job)
    kinds = {"default": "dp_reshardable", "fully_reshardable": "fully_reshardable", "ranks": "distrib_optim.pt"}
    found = reshard.inspect(folder / form, like=folder / "hf").optimizer
    assert found["kind"] == (kinds[form] if JOBS[job][-1] else "non-distributed")
    saved.convert(folder / form, tmp_path / "out", like=folder / "hf")
    vocab = reshard.inspect(folder / "hf").vocab_size
    saved.assert_same_state(tmp_path / "out", folder / "fully_reshardable", vocab)
    common = torch.load(saved.folder(tmp_path / "out") / "common.pt", weights_only=False)
    assert {group["step"] for group in common["optimizer"]["optimizer"]["param_groups"]} == {7}
    assert (common["iteration"], common["args"].consumed_train_samples) == (7, 28)


def test_fused_adam_loads_our_output_at_another_layout(saves, te, tmp_path):
    folder = saves("MTP, PP, EP")
    saved.convert(folder / "default", tmp_path / "out", like=folder / "hf", tp=2, etp=1)
    result = te.run(2, reshard.args(tmp_path / "out").flags, ("save", "fully_reshardable", tmp_path / "again"))
    saved.assert_same_state(tmp_path / "again", folder / "fully_reshardable")
    assert result["steps"] == [7, 7, 7] and result["samples"] == 28


@pytest.mark.parametrize("form", ["default", "fully_reshardable", "ranks"])
def test_dropped_mtp_layers_take_their_state_along(form, saves, tmp_path):
    folder = saves("MTP, PP, EP")
    saved.convert(folder / form, tmp_path / "out", like=folder / "hf", mtp="drop")
    saved.assert_same_state(tmp_path / "out", folder / "fully_reshardable", without="mtp.")
    assert not any("mtp." in key for key in saved.tensors(tmp_path / "out"))


def _refused(source, tmp_path, words):
    with pytest.raises(reshard.InputError, match=f"{words}.*--optimizer drop"):
        saved.convert(source, tmp_path / "out", verify="none")
    assert not list((tmp_path / "out").rglob("*"))
    assert saved.convert(source, tmp_path / "out", optimizer="drop").dropped["optimizer state"]


def test_a_model_in_fp32_is_its_own_master(te, tmp_path):
    saved.convert(reference.make(tmp_path / "hf", "llama").path, tmp_path / "seed", dtype="fp32")
    actions = [("save", form, tmp_path / form) for form in ("default", "ranks")]
    te.run(1, [*reshard.args(tmp_path / "seed").flags, "--finetune"], ("invent",), *actions)
    saved.convert(tmp_path / "default", tmp_path / "kept")
    found = saved.tensors(tmp_path / "kept")
    for key, tensor in saved.tensors(tmp_path / "default").items():
        ours = found[key if key.startswith(saved.STATE) else f"{saved.STATE}param.{key}"]
        assert torch.equal(ours[:301], tensor[:301]), key
    _refused(tmp_path / "ranks", tmp_path, "nothing can prove their order")


def test_a_missing_rank_of_buffers_is_refused(saves, tmp_path):
    source = shutil.copytree(saves("tied, VPP, buckets") / "ranks", tmp_path / "source")
    (saved.folder(source) / "mp_rank_00_001/distrib_optim.pt").unlink()
    _refused(source, tmp_path, "lacks some or all of 'layers.1")


def test_open_compares_the_copies_of_weights_whose_masters_it_reads(saves, tmp_path):
    source = shutil.copytree(saves("tied, VPP, buckets") / "ranks", tmp_path / "source")
    last_stage = weights.rank_files(source)["mp_rank_00_001"]
    weights.edit_rank(last_stage, lambda state: state["model1"]["output_layer.weight"].data[7].neg_())
    assert "should hold the same values" in refusal_of_both(source, tmp_path, from_master=True)


def test_buffers_of_another_stage_are_refused(saves, tmp_path):
    source = shutil.copytree(saves("tied, VPP, buckets") / "ranks", tmp_path / "source")
    shutil.copy(*(saved.folder(source) / f"mp_rank_00_00{stage}/distrib_optim.pt" for stage in (0, 1)))
    _refused(source, tmp_path, "do not fit")


def test_buffers_of_another_tensor_rank_are_refused(saves, tmp_path):
    source = shutil.copytree(saves("sequential, EP 1") / "ranks", tmp_path / "source")
    shutil.copy(*(saved.folder(source) / f"mp_rank_0{rank}/distrib_optim.pt" for rank in (0, 1)))
    _refused(source, tmp_path, "does not round to it")
