"""Megatron-LM trains with NVIDIA's Muon, and resumes from our output at another layout."""

import pytest

import reshard
from tests.formats.megatron.optimizer import saved
from tests.formats.megatron.optimizer.resumed import AFTER, Job, Judge
from tests.oracle import reference
from tests.oracle.process import RefusedError
from tests.support import peers

pytestmark = pytest.mark.slow

MUON = "--optimizer muon"
LAYER_WISE = f"{MUON} --use-distributed-optimizer"
LION = "--muon-scalar-optimizer lion"
TUNED = "--muon-nesterov --muon-no-split-qkv --muon-num-ns-steps 3 --muon-extra-scale-factor 2 --moe-router-skip-muon"
MOE = Job("qwen3_moe", "--optimizer dist_muon")
# Name: whose Adam it has, the job, the layout that saves, the layout that resumes.
MOVES = {
    "dist_muon, experts joined": ("te", MOE, "EP2", "alone"),
    "dist_muon, experts parted": ("te", MOE, "alone", "EP2 x PP2"),
    "layer-wise, TP to VPP": ("local", Job("llama", LAYER_WISE, layers=4), "TP2 x DP2", "VPP2"),
    "layer-wise, tied, VPP to TP": ("te", Job("qwen2", LAYER_WISE, layers=4), "VPP2", "TP2"),
    "layer-wise, Lion": ("te", Job("qwen3_moe", f"{LAYER_WISE} {LION}"), "EP2", "PP2"),
    "layer-wise, tuned, latent": ("te", Job("deepseek_v3", f"{LAYER_WISE} {TUNED}"), "PP2", "EP2"),
    "plain, torch's Adam": ("local", Job("qwen3_moe", MUON), "alone", "EP2"),
    "plain, fused Adam": ("te", Job("qwen3_moe", MUON), "EP2", "PP2"),
    "plain, Lion": ("local", Job("llama", f"{MUON} {LION}"), "TP2", "DP2"),
    "plain, fp32": ("local", Job("llama", MUON, dtype="fp32"), "TP2", "PP2"),
    "Lion for the matrices": ("te", Job("llama", "--optimizer lion"), "TP2", "DP2"),
}


@pytest.fixture(scope="module")
def judges(request, tmp_path_factory):
    made = {}

    def judge(spec):
        if spec not in made:
            made[spec] = Judge(request.getfixturevalue(spec), lambda: tmp_path_factory.mktemp("run"))
        return made[spec]

    return judge


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.sample("dist_muon, experts joined")
def test_training_goes_on_as_if_unbroken(move, judges):
    spec, *details = MOVES[move]
    judges(spec).assert_goes_on(*details)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.sample("dist_muon, experts joined")
def test_at_its_own_layout_our_flags_resume_the_run_and_our_copy_exactly(move, judges):
    spec, job, layout, _ = MOVES[move]
    judge = judges(spec)
    whole = judge.unbroken(job, layout)
    for start in (whole.folder / "default", judge.convert(job, layout, layout, "by name")):
        assert any("These flags resume the optimizer (" in note for note in reshard.args(start).warnings)
        assert judge.resume(job, layout, layout, start).losses == whole.losses[-AFTER:]


@pytest.mark.parametrize("across", ["alone", "EP2 x PP2"])
@pytest.mark.sample("alone")
def test_our_flags_load_megatrons_own_save_just_where_it_can(across, judges):
    judge = judges("te")
    start = judge.unbroken(MOE, "EP2").folder / "by name"
    if across == "alone":
        assert "--no-load-optim" in reshard.args(start, ep=1).flags
        flags = [*reshard.args(start).flags, "--expert-model-parallel-size", "1"]
        with pytest.raises(RefusedError, match="different lengths"):
            judge.trainer.run(1, flags, layers="local")
    else:
        ours = judge.resume(MOE, "EP2", across, judge.convert(MOE, "EP2", across))
        assert judge.resume(MOE, "EP2", across, start).losses == ours.losses


# Name: family, changes to its config, flags, the layout that saves, the layout that loads. No CPU can train these.
CUT = {"tp": 2, "ep": 2, "etp": 1}
UNTRAINABLE = {
    "ETP": ("qwen3_moe", {}, LAYER_WISE, CUT, {"tp": 2, "etp": 2}),
    "experts' biases, joined": ("gpt_oss", {}, LAYER_WISE, CUT, {"pp": 2}),
    "experts' biases, parted": ("gpt_oss", {}, LAYER_WISE, {}, CUT),
    "experts' biases, plain": ("gpt_oss", {}, MUON, {}, {"tp": 2, "etp": 1}),
    "MTP": ("deepseek_v3", {"mtp": 1}, LAYER_WISE, {"pp": 2}, CUT),
    "MTP alone": ("deepseek_v3", {"mtp": 1}, f"{LAYER_WISE} --freeze-base-model-for-mtp", {"ep": 2}, {"tp": 2}),
    "no family": ("qwen3_moe", {}, f"{LAYER_WISE} --apply-residual-connection-post-layernorm", CUT, {"pp": 2}),
}


@pytest.mark.parametrize("case", UNTRAINABLE)
@pytest.mark.sample("experts' biases, parted")
def test_megatron_saves_again_the_state_that_it_loads_from_us(case, te, tmp_path):
    family, changes, flags, before, after = UNTRAINABLE[case]
    reference.make(tmp_path / "hf", family, **changes)
    saved.convert(tmp_path / "hf", tmp_path / "seed", **before)
    flags = [*reshard.args(tmp_path / "seed").flags, "--finetune", *flags.split()]
    te.run(2, flags, ("invent",), *(("save", form, tmp_path / form) for form in ("default", "fully_reshardable")))
    assert (reshard.inspect(tmp_path / "default").family is None) == (case == "no family")
    saved.convert(tmp_path / "default", tmp_path / "out", **after)
    result = te.run(2, reshard.args(tmp_path / "out").flags, ("save", "fully_reshardable", tmp_path / "again"))
    assert result["iteration"] == 7
    assert set(result["steps"]) == {None, 7}
    saved.assert_same_keyed_state(tmp_path / "again", tmp_path / "fully_reshardable", vocab=301)


@pytest.mark.parametrize("twin", ["glm_moe_dsa", "nemotron_h", "qwen3_next"])
@pytest.mark.sample("glm_moe_dsa")
def test_indexers_and_mixers_keep_the_optimizer_and_the_group_that_megatron_gave_them(twin, te, tmp_path):
    hf = peers.unpack(f"bridge_{twin}", tmp_path) / "hf"
    saved.convert(hf, tmp_path / "seed", loader="bridge")
    flags = [*reshard.args(tmp_path / "seed").flags, "--finetune", *LAYER_WISE.split()]
    flags += ["--dsa-indexer-loss-coeff", "0.01"] * (twin == "glm_moe_dsa")
    te.run(1, flags, ("invent",), *(("save", form, tmp_path / form) for form in ("default", "fully_reshardable")))
    saved.convert(tmp_path / "default", tmp_path / "out", like=hf, ep=2)
    te.run(2, reshard.args(tmp_path / "out").flags, ("save", "fully_reshardable", tmp_path / "again"))
    saved.assert_same_keyed_state(tmp_path / "again", tmp_path / "fully_reshardable", reshard.inspect(hf).vocab_size)
