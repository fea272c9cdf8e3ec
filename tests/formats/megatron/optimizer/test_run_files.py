"""The other files of a step are carried where they stay valid, and are otherwise refused until accepted."""

import json
import os
import shutil

import pytest

import reshard
from reshard.checkpoint.saved_run import SavedRun, Saver
from reshard.run import small_files
from tests.formats.megatron.optimizer import saved
from tests.support import tiny

LOST = "files of the run that the target cannot use"
SAME = {"tp": 2}  # the golden's layout. Its DP is 2


def put(folder, *paths):
    """Make these files, each with bytes of its own."""
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(os.urandom(100))


def loader_files(folder):
    return [f"{folder}train_dataloader_dprank{rank:03d}.pt" for rank in (0, 1)]


def assert_carried(source, target, paths, new_paths=None):
    for path, new_path in zip(paths, new_paths or paths, strict=True):
        assert (target / new_path).read_bytes() == (source / path).read_bytes()


def assert_refused_until_accepted(source, target, gap, words, lost, **options):
    with pytest.raises(reshard.InputError, match=f"{words}.*--accept {gap}"):
        saved.convert(source, target, **options)
    assert not list(target.rglob("*"))
    assert saved.convert(source, target, accept=[gap], **options).dropped[LOST] == len(lost)
    record = json.loads((target / "reshard.json").read_text())
    assert record["dropped"][LOST]["keys"] == sorted(lost) and record["accepted"] == [gap]
    assert not {path.name for path in target.rglob("*")} & {os.path.basename(path) for path in lost}


def test_a_copy_has_the_files_that_nobody_knows(flat, tmp_path):
    paths = ["ema.pt", "sampler/0.json", "sampler/.metadata"]
    put(saved.folder(flat), *paths, ".env", "train.log", "hf/model.safetensors")
    result = saved.convert(flat, tmp_path / "out", **SAME)
    assert_carried(saved.folder(flat), saved.folder(tmp_path / "out"), paths)
    assert not (saved.folder(tmp_path / "out") / "train_state.pt").exists()  # Bridge fails on Megatron-LM's
    assert result.dropped["logs, and what other runs and downloads left in the folder"] == 2
    assert result.dropped["a Hugging Face export of the same weights"] == 1
    assert reshard.verify(tmp_path / "out").ok
    (saved.folder(tmp_path / "out") / "ema.pt").write_bytes(bytes(100))
    assert not reshard.verify(tmp_path / "out").ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"pp": 2}, "layout changes from TP2 to PP2"), (SAME | {"layers": "0"}, "model is edited")],
    ids=["layout", "edit"],
)
def test_any_other_target_lacks_them(options, cause, flat, tmp_path):
    put(saved.folder(flat), "ema.pt")
    assert [row["name"] for row in reshard.plan(flat, "megatron", **options).differences] == ["run_files"]
    assert_refused_until_accepted(flat, tmp_path / "out", "run_files", f"'ema.pt'.*{cause}", ["ema.pt"], **options)


@pytest.mark.parametrize("options", [{"to": "hf"}, {"optimizer": "drop", "pp": 2}], ids=str)
def test_the_weights_alone_need_no_acceptance(options, flat, tmp_path):
    put(saved.folder(flat), "ema.pt", *loader_files("mp_rank_00/"))
    saved.convert(flat, tmp_path / "out", **options)
    assert not [*(tmp_path / "out").rglob("ema.pt"), *(tmp_path / "out").rglob("*dataloader*")]


def test_a_link_out_of_the_source_is_not_followed(flat, tmp_path):
    put(tmp_path, "private")
    (saved.folder(flat) / "notes").symlink_to(tmp_path / "private")
    assert_refused_until_accepted(flat, tmp_path / "out", "run_files", "leads out", ["notes"], **SAME)


def test_a_file_never_replaces_one_of_the_targets_own(flat, tmp_path):
    put(saved.folder(flat), "common.pt.d/x", "huggingface")
    with pytest.raises(reshard.InputError, match="needs the name"):
        saved.convert(flat, tmp_path / "out", **SAME)


def test_a_large_file_is_never_read_whole_and_is_read_back(flat, tmp_path, monkeypatch):
    monkeypatch.setattr(small_files, "PART", 1 << 16)
    (saved.folder(flat) / "replay.bin").write_bytes(os.urandom(5 << 16))
    whole = small_files.Carried.__bytes__
    monkeypatch.setattr(small_files.Carried, "__bytes__", lambda file: file.path != "replay.bin" and whole(file))
    saved.convert(flat, tmp_path / "out", **SAME)
    assert_carried(saved.folder(flat), saved.folder(tmp_path / "out"), ["replay.bin"])

    write = small_files.write

    def damaging(target, files):
        write(target, {path: b"?" if path.endswith("replay.bin") else file for path, file in files.items()})

    monkeypatch.setattr(small_files, "write", damaging)
    with pytest.raises(reshard.MismatchError, match=r"replay\.bin differs"):
        saved.convert(flat, tmp_path / "damaged", **SAME)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{step}/mp_rank_00/", "{step}/mp_rank_00_000/"),
        ("dataloader/{step}/mp_rank_00/", "dataloader/{step}/mp_rank_00_000/"),
        ("energon/{step}/", "energon/{step}/"),
    ],
    ids=["Megatron-LM", "its scripts", "Bridge"],
)
def test_energons_state_follows_any_layout(before, after, flat, tmp_path):
    step = saved.folder(flat).name
    before, after = (loader_files(folder.format(step=step)) for folder in (before, after))
    put(flat, *before, *loader_files("energon/iter_0000999/"))
    result = saved.convert(flat, tmp_path / "out", pp=2)
    assert_carried(flat, tmp_path / "out", before, after)
    assert len(list((tmp_path / "out").rglob("*dprank*"))) == 2
    assert "resume at that DP" in " ".join(result.warnings)
    assert reshard.verify(flat, tmp_path / "out").ok


def test_energons_state_in_the_folders_of_ep_ranks_needs_its_layout(flat, tmp_path):
    paths = ["mp_rank_00_000/train_dataloader_dprank000.pt", "mp_rank_00_001/train_dataloader_dprank001.pt"]
    put(saved.folder(flat), *paths)
    saved.convert(flat, tmp_path / "copy", **SAME)
    assert_carried(saved.folder(flat), saved.folder(tmp_path / "copy"), paths)
    assert_refused_until_accepted(flat, tmp_path / "out", "data_loader", "layout changes", paths)


def test_slimes_place_in_its_prompts_is_that_of_the_step(flat, tmp_path):
    step = reshard.inspect(flat).iteration
    put(flat, *(f"rollout/global_dataset_state_dict_{number}.pt" for number in (step, step + 1)))
    saved.convert(saved.folder(flat), tmp_path / "out", pp=2)
    assert_carried(flat, tmp_path / "out", [f"rollout/global_dataset_state_dict_{step}.pt"])
    assert len(list((tmp_path / "out/rollout").iterdir())) == 1


def test_ms_swifts_arguments_stay_beside_the_tracker(flat, tmp_path):
    run = flat.rename(tmp_path / f"checkpoint-{reshard.inspect(flat).iteration}")
    (run / "args.json").write_text('{"tuner_type": "full"}')
    saved.convert(run, tmp_path / "out", pp=2)
    assert_carried(run, tmp_path / "out", ["args.json"])


def test_verls_data_loader_has_no_place_in_a_run_of_megatrons(flat, tmp_path):
    step = tmp_path / "verl/global_step_3"
    shutil.copytree(saved.folder(flat), step / "actor/dist_ckpt")
    put(step, "data.pt")
    assert_refused_until_accepted(step, tmp_path / "out", "data_loader", "Only verl", ["../../data.pt"], **SAME)


@pytest.mark.slow
def test_a_layout_that_cannot_have_the_loaders_dp_is_refused(local, tmp_path):
    saved.convert(tiny.save(tmp_path / "hf", "qwen3_moe"), tmp_path / "seed")
    flags = [*reshard.args(tmp_path / "seed").flags, "--finetune", "--use-distributed-optimizer"]
    local.run(1, flags, ("invent",), ("save", "fully_reshardable", tmp_path / "run"))
    path = "mp_rank_00/train_dataloader_dprank000.pt"
    put(saved.folder(tmp_path / "run"), path)
    assert_refused_until_accepted(tmp_path / "run", tmp_path / "out", "data_loader", "DP 1, and EP2", [path], ep=2)


def test_bridges_own_counters_are_carried(flat, tmp_path, monkeypatch):
    monkeypatch.setattr(SavedRun, "saver", Saver.BRIDGE)  # no golden of Bridge's has optimizer state
    saved.convert(flat, tmp_path / "out", pp=2)
    assert_carried(saved.folder(flat), saved.folder(tmp_path / "out"), ["train_state.pt"])
