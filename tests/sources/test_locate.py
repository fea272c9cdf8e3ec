"""The walk down to the weights, over folders in which a file named `weights` stands for a checkpoint."""

import pytest

from reshard.errors import InputError, UnfinishedError
from reshard.sources.locate import locate
from reshard.storage import open_store
from reshard.storage.local import LocalStore

TRACKER = "latest_checkpointed_iteration.txt"
# Each trainer's tracker, what it says of step 7, and the folder of a step.
RUNS = {
    "Megatron": (TRACKER, "7", "iter_{:07d}"),
    "verl": (TRACKER, "7\n", "global_step_{}/actor"),
    "DeepSpeed": ("latest", "global_step7", "global_step{}"),
    "SkyRL": ("latest_ckpt_global_step.txt", "7", "global_step_{}/policy"),
    "Automodel": ("LATEST.txt", "epoch_0_step_7", "epoch_0_step_{}/model"),
    "nanotron": ("latest.txt", "7", "{}"),
}


def save_run(run, trainer, steps=(7, 12)):
    tracker, text, folder = RUNS[trainer]
    for step in steps:
        weights = run / folder.format(step)
        weights.mkdir(parents=True)
        (weights / "weights").touch()
        (weights / "model_config.json").touch()
    (run / tracker).write_text(text)
    return lambda step: str(run / folder.format(step))


def located(folder, iteration=None):
    return locate(open_store(folder), iteration, lambda files: "weights" in files).store.url


@pytest.mark.parametrize("below", [".", "experiment/checkpoints"])
@pytest.mark.parametrize("trainer", RUNS)
def test_every_tracker_is_followed_at_any_depth_unless_an_iteration_is_given(trainer, below, tmp_path):
    folder_of = save_run(tmp_path / below, trainer)
    assert located(tmp_path) == folder_of(7)
    assert located(tmp_path, 12) == folder_of(12)


@pytest.mark.parametrize("below", [".", "experiment/checkpoints"])
@pytest.mark.parametrize("trainer", RUNS)
def test_another_step_never_stands_in_for_the_one_that_is_named(trainer, below, tmp_path):
    save_run(tmp_path / below, trainer, steps=[12])
    with pytest.raises(UnfinishedError, match=r"names .*7.*no weights of that step\. It has '\w*12'"):
        located(tmp_path)
    with pytest.raises(UnfinishedError, match="--iteration names step 9,"):
        located(tmp_path, 9)


@pytest.mark.parametrize("below", [".", "experiment/checkpoints"])
def test_a_damaged_tracker_of_megatron_is_named(below, tmp_path):
    save_run(tmp_path / below, "Megatron", steps=[7])
    (tmp_path / below / TRACKER).write_text("seven")
    with pytest.raises(InputError, match=f"{TRACKER} holds 'seven'"):
        located(tmp_path)


@pytest.mark.parametrize("iteration", [None, 7])
@pytest.mark.parametrize("trainer", ["Megatron", "nanotron"])
def test_a_run_is_not_listed_where_the_steps_folder_is_known(trainer, iteration, tmp_path, monkeypatch):
    folder_of = save_run(tmp_path, trainer)
    listed = []
    list_files = LocalStore.files

    def recording(store):
        listed.append(store.url)
        return list_files(store)

    monkeypatch.setattr(LocalStore, "files", recording)
    assert located(tmp_path, iteration) == folder_of(7)
    assert folder_of(7) in listed
    assert str(tmp_path) not in listed


@pytest.mark.parametrize("beside", ["weights", "config.json"])
@pytest.mark.parametrize("others", [(), (12,)])
def test_what_lies_beside_megatrons_tracker_does_not_stand_for_a_lost_iteration(others, beside, tmp_path):
    save_run(tmp_path, "Megatron", steps=others)
    (tmp_path / beside).touch()
    with pytest.raises(UnfinishedError, match=f"{TRACKER} names step 7, but .* has no weights of that step"):
        located(tmp_path)
