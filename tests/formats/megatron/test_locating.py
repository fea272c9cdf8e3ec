"""Where the flags of `reshard args` send Megatron-LM. tests/oracle/test_which_iteration.py lets it follow them."""

import shutil

import fsspec
import pytest
import torch

import reshard
from tests.support import golden

TRACKER, STOP = "latest_checkpointed_iteration.txt", "--exit-on-missing-checkpoint"


@pytest.fixture
def run(tmp_path):
    return golden.unpack("llama_tp2pp2", tmp_path) / "torch_dist"


def place(ckpt, **options):
    flags = reshard.args(ckpt, **options).flags
    return flags[flags.index("--load") + 1 :]


def test_only_a_chosen_iteration_is_pinned(run):
    assert place(run) == [str(run), STOP]
    (run / "best").symlink_to("iter_0000010")
    pinned = [str(run), STOP, "--ckpt-step", "10"]
    assert place(f"{run}/iter_0000010/") == place(run, iteration=10) == place(run / "best") == pinned


def test_a_lone_iteration_with_no_tracker_is_pinned(run):
    (run / TRACKER).unlink()
    assert place(run) == [str(run), STOP, "--ckpt-step", "10"]


@pytest.mark.parametrize(("step", "more"), [(10, []), (20, ["--ckpt-step", "10"])])
def test_the_train_state_is_what_megatron_would_follow(run, step, more):
    torch.save({"step": torch.tensor(step)}, run / "latest_train_state.pt")
    assert place(run) == [str(run), STOP, *more]


@pytest.mark.parametrize(("folder", "text"), [("release", "release"), ("iter_0000000", "0")])
@pytest.mark.parametrize("tracker", ["10", None])
def test_a_folder_that_no_flag_selects(run, folder, text, tracker):
    shutil.copytree(run / "iter_0000010", run / folder)
    if tracker is None:
        (run / TRACKER).unlink()
    with pytest.raises(reshard.InputError, match=f"Write {text} in {run / TRACKER}"):
        reshard.args(run / folder)
    (run / TRACKER).write_text(text)
    assert place(run / folder) == [str(run), STOP]


def test_a_train_state_that_says_release(run):
    torch.save({"step": torch.tensor(0), "release": torch.tensor(True)}, run / "latest_train_state.pt")
    with pytest.raises(reshard.InputError, match=r"names release\. Remove .*latest_train_state\.pt, and write 10"):
        reshard.args(run)


def test_a_tracker_that_only_we_can_read(run):
    (run / TRACKER).write_text("10\r\n", "utf-8-sig")
    with pytest.raises(reshard.InputError, match="plain ASCII"):
        reshard.args(run)
    (run / TRACKER).write_text("10\r\n")
    assert place(run) == [str(run), STOP]


@pytest.mark.parametrize("name", ["bare", "iter_10"])
def test_a_folder_that_megatron_never_looks_for_stops_it(run, tmp_path, name):
    folder = (run / "iter_0000010").rename(run / name)
    assert place(folder) == [str(folder), STOP]
    assert "Convert it with --to megatron" in reshard.args(folder).warnings[-1]
    reshard.convert(folder, tmp_path / "out", "megatron")
    assert place(tmp_path / "out") == [str(tmp_path / "out"), STOP]


def test_a_url_is_warned_of(run, tmp_path):
    url = f"memory://{tmp_path.name}/run"
    fsspec.filesystem("memory").put(str(run), url, recursive=True)
    assert place(f"{url}/iter_0000010") == [url, STOP, "--ckpt-step", "10"]
    assert "Copy or mount" in reshard.args(url).warnings[-1]


def test_the_base_is_not_loaded_in_place_of_the_merged_model(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    result = reshard.args(folder / "torch_dist", like=folder / "hf", adapter=folder / "peft")
    assert "--load" not in result.flags
    assert "--to megatron and --adapter" in result.warnings[-1]
