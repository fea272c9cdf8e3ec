"""Runs that freeze some weights, or have a vision tower, resume from our output at another layout."""

import pytest

import reshard
from tests.formats.megatron.optimizer import saved
from tests.formats.megatron.optimizer.resumed import Job, Judge
from tests.oracle.process import RefusedError
from tests.support import peers

pytestmark = pytest.mark.slow

ADAM = "--use-distributed-optimizer"
MUON = f"{ADAM} --optimizer muon"
BUCKETS = f"{ADAM} --overlap-grad-reduce --ddp-bucket-size 3000"
# Name: the job, the layout that saves, the layout that resumes.
MOVES = {
    "one of like layers": (Job("llama", BUCKETS, r"layers\.1\.|embedding", layers=4), "TP2 x DP2", "PP2"),
    "a whole stage": (Job("llama", ADAM, r"layers\.0\.|embedding"), "PP2", "TP2"),
    "experts": (Job("qwen3_moe", ADAM, r"\.experts\."), "EP2", "alone"),
    "experts, parted": (Job("qwen3_moe", ADAM, r"\.experts\."), "alone", "EP2"),
    "all but the experts": (Job("qwen3_moe", ADAM, r"^(?!.*\.experts\.)"), "alone", "PP2"),
    "routers and norms, Muon": (Job("qwen3_moe", MUON, "router|q_layernorm"), "alone", "EP2"),
    "experts, Muon": (Job("qwen3_moe", MUON, r"\.experts\."), "alone", "EP2"),
    "all but the experts, Muon": (Job("qwen3_moe", MUON, r"^(?!.*\.experts\.)"), "alone", "EP2"),
    "trained tower": (Job("qwen2_5_vl", ADAM), "TP2", "PP2"),
    "trained tower, Muon": (Job("qwen2_5_vl", MUON), "DP2", "TP2"),
    "frozen tower": (Job("qwen2_5_vl", ADAM, r"visual\.(?!visual|merger)"), "DP2", "TP2"),
}


@pytest.fixture(scope="module")
def judge(te, tmp_path_factory):
    return Judge(te, lambda: tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.sample("experts")
def test_training_goes_on_as_if_unbroken(move, judge):
    judge.assert_goes_on(*MOVES[move])


def test_the_user_is_told_what_a_script_must_freeze(judge, tmp_path):
    job, layout, _ = MOVES["experts"]
    source = judge.unbroken(job, layout).folder / "default"
    result = saved.convert(source, tmp_path / "out")
    assert any("layers.0.experts.0." in note and "must freeze" in note for note in result.warnings)
    for checkpoint in (source, tmp_path / "out"):
        notes = " ".join(reshard.args(checkpoint).warnings)
        assert "a script must freeze 'layers.0.experts.0." in notes
        assert "flags resume" not in notes
    with pytest.raises(RefusedError, match=r"optimizer\.state\.\w+\.decoder\.layers\.mlp\.experts"):
        judge.trainer.run(1, reshard.args(tmp_path / "out").flags, layers="local")


def test_a_layout_that_leaves_the_dense_optimizer_empty_is_refused(judge):
    with pytest.raises(reshard.InputError, match="trained only experts"):
        judge.convert(MOVES["all but the experts"][0], "alone", "EP2")


def test_a_master_weight_that_is_no_weights_is_refused(judge, tmp_path):
    job, layout, _ = MOVES["experts"]
    source = saved.copy(judge.unbroken(job, layout).folder / "default", tmp_path)
    saved.edit_chunk(source, ("optimizer.distributed.dp_group_idx_0.", ".param"), (0,), lambda master: master + 1)
    with pytest.raises(reshard.InputError, match=r"do not fit.*--optimizer drop"):
        saved.convert(source, tmp_path / "out")


@pytest.mark.parametrize("flags", [ADAM, MUON])
@pytest.mark.sample(ADAM)
def test_megatron_saves_again_the_state_of_a_tower_that_tp_cuts(flags, te, tmp_path):
    twin = peers.unpack("bridge_qwen3_5", tmp_path) / "hf"
    tower = ("tower", "cut", twin)
    saved.convert(twin, tmp_path / "seed", tp=2, loader="megatron", mtp="drop")
    seed = reshard.args(tmp_path / "seed").flags
    flags = [*seed[: seed.index("--load")], *flags.split()]
    saves = [("save", form, tmp_path / form) for form in ("default", "fully_reshardable")]
    te.run(2, flags, tower, ("randomise",), ("invent",), *saves)
    saved.convert(tmp_path / "default", tmp_path / "out", like=twin, mtp="drop")
    te.run(1, reshard.args(tmp_path / "out").flags, tower, ("save", "fully_reshardable", tmp_path / "again"))
    assert any(key.startswith(f"{saved.STATE}param.vision_model.") for key in saved.tensors(tmp_path / "again"))
    saved.assert_same_keyed_state(tmp_path / "again", tmp_path / "fully_reshardable", vocab=268)


def test_megatron_loads_the_weights_of_a_stacked_tower_beside_keys_by_layer(te, tmp_path):
    twin = peers.unpack("bridge_qwen3_5", tmp_path) / "hf"
    saved.convert(twin, tmp_path / "out", loader="megatron", mtp="drop")
    flags = [*reshard.args(tmp_path / "out").flags, ADAM]
    te.run(1, flags, ("tower", "cut", twin), ("invent",), ("save", "fully_reshardable", tmp_path / "again"))
    ours, again = saved.tensors(tmp_path / "out"), saved.tensors(tmp_path / "again")
    stacked = [key for key in ours if key.startswith("vision_model.decoder.layers.")]
    assert stacked and all(again[key].equal(ours[key].to(again[key].dtype)) for key in stacked)
