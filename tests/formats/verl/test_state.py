"""What becomes of verl's own saves, and of damaged ones, without a trainer."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard
from tests.formats.trainers import saves
from tests.support import golden, tiny, weights

FSDP1 = "verl_fsdp1_qwen3_moe"
FSDP2 = "verl_fsdp2_qwen3_moe"
ACTOR = "global_step_7/actor"


def convert(source, target, to="verl", **options):
    return reshard.convert(source, target, to, executor="local", **options)


def load(path):
    return torch.load(path, weights_only=False)


def edit(folder, change, pattern="optim_*.pt"):
    for path in folder.glob(pattern):
        saved = load(path)
        change(saved)
        torch.save(saved, path)


def local(value):
    return getattr(value, "_local_tensor", value)


def swap(saved, one, other):
    saved["state"][one], saved["state"][other] = saved["state"][other], saved["state"][one]


def in_two_groups(saved):
    [group] = saved["param_groups"]
    saved["param_groups"] = [group | {"params": group["params"][:1]}, group | {"params": group["params"][1:]}]


def without_the_last(saved):
    del saved["state"][saved["param_groups"][0]["params"].pop()]


@pytest.mark.parametrize("name", [FSDP1, FSDP2])
@pytest.mark.parametrize("ranks", [1, 7, 24])
def test_the_ranks_that_saved_it_get_their_own_shards_back(name, ranks, tmp_path):
    save = saves.unpack(name, tmp_path)
    convert(save.source, tmp_path / "other", world_size=ranks)
    convert(tmp_path / "other", tmp_path / "back", world_size=3)
    for path in [*save.source.glob("model_*.pt"), *save.source.glob("optim_*.pt")]:
        ours, theirs = load(tmp_path / "back" / ACTOR / path.name), load(path)
        assert list(ours) == list(theirs)
        assert ours.pop("param_groups", None) == theirs.pop("param_groups", None)
        ours, theirs = (torch.utils._pytree.tree_map(local, dict(saved)) for saved in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "change", "pattern", "words"),
    [
        (FSDP2, lambda saved: swap(saved, 1, 2), "*", "the state at the place of model.layers.0.self_attn.q_proj"),
        (FSDP2, without_the_last, "*", "counts 24 where the model has 25"),
        (FSDP2, in_two_groups, "*", "each of its 2 groups"),
        (FSDP2, lambda saved: saved["state"].pop(3), "*_1", "disagree on"),
        (FSDP2, lambda saved: saved["state"][0].update(max_exp_avg_sq=0), "*", "not Adam's state"),
        (FSDP2, lambda saved: saved["state"].clear(), "*", "has not made a step"),
        (FSDP2, lambda saved: saved["param_groups"][0].update(lr=torch.tensor(1.0)), "*", "only numbers and text"),
        (FSDP2, lambda saved: [held["step"].add_(1) for held in saved["state"].values()], "*_2", "not of one save"),
        (FSDP1, lambda saved: saved["param_groups"][0].update(lr=1.0), "*_1", "not of one save"),
        (FSDP1, lambda saved: swap(saved, 0, 1), "*", "fit no way to wrap"),
        (FSDP1, without_the_last, "*", "fit no way to wrap"),
        (FSDP1, lambda saved: saved["state"].pop(1), "*_2", "differ in size"),
        (FSDP1, lambda saved: saved.pop("state"), "*", "not the state dict of one torch optimizer"),
    ],
)
def test_state_whose_place_is_not_proved_is_refused(name, change, pattern, words, tmp_path):
    save = saves.unpack(name, tmp_path)
    edit(save.source, change, f"optim_{pattern}.pt")
    with pytest.raises(reshard.InputError, match=rf"{words}.*--optimizer drop"):
        convert(save.source, tmp_path / "out", world_size=2)
    assert not (tmp_path / "out").exists()
    convert(save.source, tmp_path / "out", world_size=2, optimizer="drop")
    assert reshard.verify(save.twin, tmp_path / "out").ok


@pytest.mark.parametrize("kind", ["optim", "extra_state"])
def test_a_lost_file_is_named(kind, tmp_path):
    save = saves.unpack(FSDP2, tmp_path)
    (save.source / f"{kind}_world_size_3_rank_1.pt").unlink()
    with pytest.raises(reshard.InputError, match=f"{kind}_world_size_3_rank_1.pt is missing"):
        convert(save.source, tmp_path / "out", world_size=2)


def test_each_parameter_keeps_its_own_step(tmp_path):
    save = saves.unpack(FSDP2, tmp_path)
    edit(save.source, lambda saved: [saved["state"][4]["step"].add_(5), saved["state"].pop(2)])
    convert(save.source, tmp_path / "out", world_size=2)
    state = load(tmp_path / "out" / ACTOR / "optim_world_size_2_rank_1.pt")["state"]
    assert [state[number]["step"].item() for number in (1, 3, 4)] == [1, 1, 6]
    assert 2 not in state


@pytest.mark.parametrize("name", [FSDP1, FSDP2])
def test_a_changed_moment_is_noticed(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    convert(save.source, tmp_path / "out", world_size=2)
    assert reshard.verify(save.source, tmp_path / "out").ok
    edit(save.source, lambda saved: local(saved["state"][1]["exp_avg_sq"]).view(-1)[0].add_(1), "optim_*_1.pt")
    assert not reshard.verify(save.source, tmp_path / "out").ok


def test_the_rest_of_the_step_goes_along_or_is_refused(tmp_path):
    save = saves.unpack(FSDP2, tmp_path)
    (save.source.parent / "data.pt").write_bytes(b"the loader")
    (save.source.parent / "replay.bin").write_bytes(b"of the ranks?")
    convert(save.source, tmp_path / "same")
    for path in ("../data.pt", "../replay.bin", "extra_state_world_size_3_rank_2.pt", "huggingface/tokenizer.json"):
        assert (tmp_path / "same" / ACTOR / path).read_bytes() == (save.source / path).read_bytes()
    with pytest.raises(reshard.InputError, match=r"replay\.bin.*from 3 to 2.*--accept run_files"):
        convert(save.source, tmp_path / "two", world_size=2)
    convert(save.source, tmp_path / "two", world_size=2, accept="run_files")
    assert (tmp_path / "two/global_step_7/data.pt").read_bytes() == b"the loader"
    assert (tmp_path / "two/latest_checkpointed_iteration.txt").read_text() == "7"
    assert load(tmp_path / "two" / ACTOR / "extra_state_world_size_2_rank_1.pt").keys() == {"lr_scheduler"}


def test_a_target_is_replaced_until_a_run_has_saved_in_it(tmp_path):
    save = saves.unpack(FSDP2, tmp_path)
    out = tmp_path / "out"
    convert(save.source, out, world_size=2)
    assert not convert(save.source, out, world_size=2).write_bytes
    with pytest.raises(reshard.InputError, match="--world-size"):
        convert(save.source, out, world_size=4)
    convert(save.source, out, world_size=4, overwrite=True)
    assert not list(out.rglob("*world_size_2*"))
    assert reshard.verify(out).ok
    (out / "latest_checkpointed_iteration.txt").write_text("8")
    with pytest.raises(reshard.InputError, match="A training run has saved"):
        convert(save.source, out, world_size=2, overwrite=True)
    (out / "latest_checkpointed_iteration.txt").write_text("7")
    shutil.copytree(out / "global_step_7", out / "global_step_9")
    with pytest.raises(reshard.InputError, match="A training run has saved"):
        convert(save.source, out, world_size=2, overwrite=True)


@pytest.mark.parametrize("name", [FSDP1, FSDP2])
def test_the_state_follows_a_cut(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    convert(save.source, tmp_path / "out", world_size=2, layers="1")
    assert reshard.verify(save.source, tmp_path / "out", layers="1", optimizer="keep").ok


def test_the_masters_of_a_run_that_goes_on_are_not_rounded(tmp_path):
    megatrons = golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", tmp_path) / "torch_dist"
    for number, source in enumerate((saves.unpack(FSDP2, tmp_path).source, megatrons)):
        out = tmp_path / str(number)
        with pytest.raises(reshard.InputError, match="--dtype bf16 would round them"):
            convert(source, out, world_size=2, optimizer="keep", dtype="bf16")
        assert not out.exists()
        assert reshard.plan(source, "verl", world_size=2, optimizer="keep", dtype="fp32").optimizer["kept"]
        convert(source, out, world_size=2, optimizer="drop", dtype="bf16")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_nor_are_the_few_that_are_trained_beside_frozen_16_bit_weights(tmp_path):
    twin = tiny.save(tmp_path / "hf", "llama")
    key = "model.layers.0.self_attn.q_proj.weight"
    model = {name: value.bfloat16() for name, value in weights.load(twin).items()}
    model[key] = torch.randn(model[key].shape)
    state = {"step": torch.tensor(3.0), "exp_avg": model[key] / 2, "exp_avg_sq": model[key] ** 2}
    group = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "params": [key]}
    saved = {"model": model, "optimizer": {"state": {key: state}, "param_groups": [group]}}
    dcp.save(saved, checkpoint_id=tmp_path / "step_3")
    options = {"like": twin, "world_size": 1, "optimizer": "keep"}
    with pytest.raises(reshard.InputError, match="--dtype bf16 would round them"):
        convert(tmp_path / "step_3", tmp_path / "out", dtype="bf16", **options)
    convert(tmp_path / "step_3", tmp_path / "out", **options)
    written = load(next((tmp_path / "out").rglob("model_*.pt")))
    assert torch.equal(local(written[key]), model[key])


def test_a_lora_run_goes_merged_and_without_state(tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_lora", tmp_path)
    with pytest.raises(reshard.InputError, match="--optimizer drop"):
        convert(save.source, tmp_path / "out", world_size=2)
    convert(save.source, tmp_path / "out", world_size=2, optimizer="drop")
    convert(tmp_path / "out", tmp_path / "back", "hf")
    torch.testing.assert_close(weights.load(tmp_path / "back"), weights.load(save.twin), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {}, "Give --world-size"),
        ("llama", {"world_size": 2, "tp": 2}, "leave out --tp"),
        ("llama", {"world_size": 6, "fsdp_size": 4}, "does not divide"),
        ("granitemoe", {"world_size": 2}, "order of the parameters of granitemoe.*--to hf"),
    ],
)
def test_what_verl_could_not_load_is_refused(family, options, words, tmp_path):
    with pytest.raises(reshard.InputError, match=words):
        convert(tiny.save(tmp_path / "hf", family), tmp_path / "out", **options)


@pytest.mark.parametrize("name", [FSDP1, FSDP2])
def test_bucket_to_bucket(name, tmp_path, bucket):
    save = saves.unpack(name, tmp_path)
    (save.source.parent / "data.pt").write_bytes(b"the loader")
    bucket.upload(save.root / "verl", "run")
    options = {"src_options": bucket.options, "dst_options": bucket.options}
    convert(f"{bucket.url}/run", f"{bucket.url}/out", world_size=2, **options)
    assert reshard.verify(save.source, f"{bucket.url}/out", dst_options=bucket.options, optimizer="keep").ok


def test_a_stopped_conversion_opens_nowhere_and_is_finished_by_the_same_command(tmp_path):
    def stop(stage, done, total):
        if stage == "Reading back":
            raise KeyboardInterrupt

    save = saves.unpack(FSDP1, tmp_path)
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        convert(save.source, out, world_size=2, on_progress=stop)
    for folder in (out, out / "global_step_7", out / ACTOR):
        with pytest.raises(reshard.InputError, match="unfinished conversion"):
            reshard.inspect(folder)
    assert convert(save.source, out, world_size=2).resumed_bytes
    assert reshard.verify(save.source, out, optimizer="keep").ok


def test_a_config_alone_is_planned_with_state(tmp_path):
    config = tiny.save(tmp_path, "qwen3_moe") / "config.json"
    planned = reshard.plan(config, "verl", world_size=3, optimizer="keep")
    assert 12 * planned.parameters < planned.write_bytes < 12 * planned.parameters + 200_000
