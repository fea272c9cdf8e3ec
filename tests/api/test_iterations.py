import json
import shutil

import pytest
from click.testing import CliRunner

import reshard
from reshard.cli.app import app
from reshard.run.executor import LocalExecutor
from reshard.sources.locate import ListedFolder
from reshard.sources.runs import TrainingRun
from reshard.storage import open_store
from reshard.storage.local import LocalStore
from tests.support import tiny, weights

TRACKER = "latest_checkpointed_iteration.txt"


def save(run, iteration):
    twin = tiny.save(run.parent / f"twin-{iteration}", "llama", iteration)
    reshard.convert(twin, run.parent / "one", "megatron", overwrite=True, verify="none")
    shutil.copytree(run.parent / "one/iter_0000001", run / f"iter_{iteration:07d}")
    (run / TRACKER).write_text(str(iteration))


@pytest.fixture
def run(tmp_path):
    for iteration in (100, 200, 300):
        save(tmp_path / "run", iteration)
    return tmp_path / "run"


def export(run, iteration="all", dst="hf-{iteration}"):
    ended = CliRunner().invoke(
        app, ["convert", str(run), str(run.parent / dst), "--to=hf", f"--iteration={iteration}", "--json"]
    )
    result = json.loads(ended.stdout)
    return ended.exit_code, {one["iteration"]: one["status"] for one in result.get("iterations", ())}, result


def test_one_pool_exports_each_and_a_rerun_only_the_new(run, monkeypatch):
    started, real = [], LocalExecutor.__init__
    monkeypatch.setattr(
        LocalExecutor, "__init__", lambda self, setup, *a: started.append(setup) or real(self, setup, *a)
    )
    assert export(run, "100,300")[:2] == (0, {100: "done", 300: "done"})
    assert sum("target" in setup.stores for setup in started) == 1
    status, statuses, result = export(run)
    assert (status, statuses) == (0, {100: "unchanged", 200: "done", 300: "unchanged"})
    assert [bool(one["stages"]) for one in result["iterations"]] == [False, True, False]
    for iteration in statuses:
        weights.assert_same(run.parent / f"hf-{iteration}", run.parent / f"twin-{iteration}")
    assert [one["write_bytes"] > 0 for one in reshard.plan(run, "hf", iteration="all").iterations] == [True] * 3


@pytest.mark.parametrize("lacks", [None, "metadata.json", ".metadata"])
@pytest.mark.parametrize("iteration", ["all", "100,200,300"])
def test_one_that_is_still_being_saved_is_skipped(lacks, iteration, run):
    (run / TRACKER).write_text("200")
    if lacks:
        (run / "iter_0000300" / lacks).unlink()
    last = "skipped" if lacks or iteration == "all" else "done"
    assert export(run, iteration)[:2] == (0, {100: "done", 200: "done", 300: last})
    assert (run.parent / "hf-300").exists() == (last == "done")


def test_with_no_tracker_only_the_newest_may_be_unfinished(run):
    (run / TRACKER).unlink()
    (run / "iter_0000300/.metadata").unlink()
    assert export(run)[:2] == (0, {100: "done", 200: "done", 300: "skipped"})
    (run / "iter_0000200/.metadata").unlink()
    assert export(run)[:2] == (2, {100: "unchanged", 200: "failed", 300: "skipped"})


@pytest.mark.parametrize("lost", ["metadata.json", ".metadata", ""], ids=["marker", "index", "folder"])
@pytest.mark.parametrize("iteration", ["all", "100,200,300"])
def test_a_damaged_one_that_the_tracker_names_fails(lost, iteration, run):
    if lost:
        (run / "iter_0000300" / lost).unlink()
    else:
        shutil.rmtree(run / "iter_0000300")
    assert export(run, iteration)[:2] == (2, {100: "done", 200: "done", 300: "failed"})


def write_train_state(path):
    import torch

    torch.save({"step": torch.tensor(7)}, path / "latest_train_state.pt")


@pytest.mark.parametrize(
    ("folder", "track"),
    [
        ("global_step_7/actor", lambda run: (run / TRACKER).write_text("7\n")),
        ("global_step7", lambda run: (run / "latest").write_text("global_step7")),
        ("global_step_7/policy", lambda run: (run / "latest_ckpt_global_step.txt").write_text("7")),
        ("epoch_0_step_7/model", lambda run: (run / "LATEST.txt").write_text("epoch_0_step_7")),
        ("epoch_0_step_7/model", lambda run: (run / "LATEST").symlink_to("epoch_0_step_7")),
        ("7", lambda run: (run / "latest.txt").write_text("7")),
        ("iter_0000007", write_train_state),
        ("checkpoint-7/global_step7", lambda run: (run / "checkpoint-7/latest").write_text("global_step7")),
    ],
    ids=["verl", "DeepSpeed", "SkyRL", "Automodel", "Automodel's link", "nanotron", "Bridge", "Trainer with DeepSpeed"],
)
def test_every_trainers_tracker_turns_a_skip_into_a_failure(folder, track, tmp_path):
    run = tmp_path / "run"
    tiny.save(run / folder, "llama")
    (run / folder / "model.safetensors").unlink()
    assert export(run)[:2] == (0, {7: "skipped"})
    track(run)
    assert export(run)[:2] == (2, {7: "failed"})


@pytest.mark.parametrize(
    "folder", ["global_step_{}/actor", "checkpoint-{}", "checkpoint/step-{}", "iter_{:07d}", "global_step{}", "pruned"]
)
def test_the_files_listed_grow_with_the_steps_and_not_with_their_square(folder, tmp_path, monkeypatch):
    model = tiny.save(tmp_path / "model", "llama")
    if folder in ("iter_{:07d}", "global_step{}"):
        reshard.convert(model, tmp_path / "megatron", "megatron", verify="none")
        model = tmp_path / "megatron/iter_0000001"
    listed, real = [], LocalStore.files
    monkeypatch.setattr(LocalStore, "files", lambda store: listed.append(found := real(store)) or found)
    counts = []
    for steps in (2, 8):
        run = tmp_path / f"run{steps}"
        for step in range(1, steps + 1):
            if folder == "pruned":  # verl removes the weights of old steps, and leaves the rest
                (run / f"global_step_{step}").mkdir(parents=True)
                (run / f"global_step_{step}/data.pt").touch()
            else:
                shutil.copytree(model, run / folder.format(step), ignore=shutil.ignore_patterns("huggingface"))
        if folder == "global_step{}":  # as DeepSpeed's, its steps have no config
            shutil.copy(tmp_path / "model/config.json", run)
        listed.clear()
        try:
            result = reshard.plan(run, "hf", iteration="all")
        except reshard.InputError as error:
            result = error.result
        assert result.iterations[0]["status"] == ("failed" if folder == "pruned" else "done")
        assert len(result.iterations) == steps
        counts.append(sum(map(len, listed)))
    assert counts[1] <= 4 * counts[0]


def test_a_config_beside_the_steps_is_read_again_if_it_changes(tmp_path):
    run = tmp_path / "run"
    for step in (1, 2):
        tiny.save(run / f"global_step{step}", "llama")
    (run / "config.json").write_text("{}")
    listed = TrainingRun(open_store(run))
    assert listed.beside(ListedFolder(open_store(run / "global_step1"), {})).config() == {}
    (run / "config.json").write_text('{"new": 1}')
    assert listed.beside(ListedFolder(open_store(run / "global_step2"), {})).config() == {"new": 1}


def test_a_newer_non_persistent_save_must_be_chosen_or_passed_over_by_name(run):
    save(run / "non_persistent", 400)
    for litter in ("one", "twin-400"):
        shutil.move(run / litter, run.parent / f"moved-{litter}")
    above = run.parent / "experiment"
    run = shutil.move(run, above / "checkpoints")
    model = above.parent / "twin-300"
    for call in (
        lambda: reshard.convert(run, above.parent / "out", "hf"),
        lambda: reshard.inspect(above),
        lambda: reshard.plan(run, "hf"),
        lambda: reshard.args(run),
        lambda: reshard.diff(model, run),
        lambda: reshard.verify(run),
        lambda: reshard.plan(model, "hf", adapter=run),
        lambda: reshard.plan(model, "hf", fill_from=run),
    ):
        with pytest.raises(reshard.InputError, match="two latest saves") as refusal:
            call()
        assert f"{run}/iter_0000300, or --iteration 300" in str(refusal.value)
        assert f"{run}/non_persistent/iter_0000400" in str(refusal.value)
    assert reshard.verify(run, model, iteration=300).ok
    assert reshard.verify(run / "iter_0000300", model).ok
    for chosen in ("non_persistent", "non_persistent/iter_0000400"):
        assert reshard.verify(run / chosen, above.parent / "moved-twin-400").ok
    [warning] = reshard.plan(run, "hf", iteration="all").warnings
    assert "non_persistent/iter_0000400 is newer" in warning


@pytest.mark.parametrize(("saved", "tracked", "refused"), [(250, 250, False), (300, 300, True), (250, 400, False)])
def test_a_non_persistent_save_counts_if_megatron_would_load_it(saved, tracked, refused, run):
    shutil.copytree(run / "iter_0000100", run / f"non_persistent/iter_{saved:07d}")
    (run / "non_persistent" / TRACKER).write_text(str(tracked))
    if refused:
        with pytest.raises(reshard.InputError, match="two latest saves"):
            reshard.inspect(run)
    else:
        assert reshard.inspect(run).path.endswith("run/iter_0000300")


def test_a_bad_one_stops_no_other_and_the_worst_status_wins(run):
    next((run / "iter_0000100").glob("*.distcp")).write_bytes(b"")
    status, statuses, result = export(run)
    assert (status, statuses) == (2, {100: "failed", 200: "done", 300: "done"})
    assert "cut short" in result["iterations"][0]["error"] and result["ok"] is False
    (run.parent / "blocked-200").write_text("a file, where a folder is needed")
    assert export(run, dst="blocked-{iteration}/hf")[:2] == (3, {100: "failed", 200: "failed", 300: "done"})
    with pytest.raises(reshard.InputError, match="1 of 2 iterations failed: '7'") as raised:
        reshard.convert(run, run.parent / "hf-{iteration}", "hf", iteration=[7, 200])
    assert [one["ok"] for one in raised.value.result.iterations] == [False, True]


def test_an_accept_may_be_for_some_iterations_but_not_for_none(tmp_path):
    run, target = tmp_path / "run", tmp_path / "out-{iteration}"
    tiny.save(run / "checkpoint-1", "llama")
    tiny.save(run / "checkpoint-2", "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(reshard.InputError, match=r"1 of 2 iterations failed: '2'.*--accept rope_scaling"):
        reshard.convert(run, target, "megatron", iteration="all")
    result = reshard.convert(run, target, "megatron", iteration="all", accept="rope_scaling")
    assert [row["accepted"] for row in result.iterations] == [[], ["rope_scaling"]]
    with pytest.raises(reshard.InputError, match=r"no difference named 'typo'.*only these: rope_scaling"):
        reshard.plan(run, "megatron", iteration="all", accept=["rope_scaling", "typo"])


def test_each_needs_a_place_of_its_own(run):
    assert "Put {iteration} in" in export(run, dst="hf")[2]["error"]
    assert export(run, 200)[2]["target"].endswith("hf-200")
    with pytest.raises(reshard.InputError, match="Only convert and plan"):
        reshard.inspect(run, iteration="all")


def test_a_trainers_own_exports(tmp_path):
    tiny.save(tmp_path / "run", "llama")
    for step in (5, 10):
        tiny.save(tmp_path / f"run/checkpoint-{step}", "llama", step)
    assert export(tmp_path / "run")[:2] == (0, {5: "done", 10: "done"})
    weights.assert_same(tmp_path / "hf-5", tmp_path / "run/checkpoint-5")


def test_a_callback_hears_of_each_stage_to_its_end(run):
    heard = []
    reshard.convert(run, run.parent / "out", "hf", on_progress=lambda *news: heard.append(news))
    stages = {stage: [(done, due) for name, done, due in heard if name == stage] for stage, _, _ in heard}
    assert len(stages) >= 2
    for counts in stages.values():
        assert counts == sorted(counts) and counts[0][0] == 0 and counts[-1][0] == counts[-1][1] > 0


@pytest.mark.parametrize("url", ["hf://acme/model", "https://huggingface.co/acme/model"])
def test_a_target_on_the_hub_is_refused_with_the_command_that_uploads(url, tmp_path):
    with pytest.raises(reshard.InputError, match=r"hf upload acme/model DIR \.$"):
        reshard.convert(tmp_path, url, "hf")


@pytest.mark.parametrize(
    ("iteration", "steps"),
    [("100-200", [100, 200]), ("150-", [200]), ("last:1", [200]), ("last:5", [100, 200]), ("0..999", [100, 200])],
)
def test_steps_by_their_place_leave_out_one_past_the_tracker(iteration, steps, run):
    (run / TRACKER).write_text("200")
    assert export(run, iteration)[:2] == (0, dict.fromkeys(steps, "done"))


def test_the_latest_is_the_trackers_or_else_the_newest_finished(run):
    (run / TRACKER).write_text("100")
    assert export(run, "latest")[2]["target"].endswith("hf-100")
    weights.assert_same(run.parent / "hf-100", run.parent / "twin-100")
    (run / TRACKER).unlink()
    assert export(run, "latest")[2]["target"].endswith("hf-300")
    (run / "iter_0000300/metadata.json").unlink()
    assert export(run, "latest")[2]["target"].endswith("hf-200")
    assert reshard.verify(run, run.parent / "twin-200", iteration="latest").ok


def test_the_mean_of_a_runs_steps(run):
    old, new = (weights.load(run.parent / f"twin-{step}") for step in (200, 300))
    mean = {key: (old[key].float() * 0.25 + new[key].float() * 0.75).to(old[key].dtype) for key in old}
    for number, iteration in enumerate(["last:2", "200-300", "200,300"]):
        soup = run.parent / f"soup-{number}"
        flags = ["--to=hf", f"--iteration={iteration}", "--weights=1,3"]
        assert CliRunner().invoke(app, ["average", str(run), str(soup), *flags]).exit_code == 0
        weights.assert_same(soup, mean)
    save(run.parent / "other", 200)
    reshard.average([run.parent / "other", run], run.parent / "both", "hf", iteration="latest", weights="1,3")
    weights.assert_same(run.parent / "both", mean)


def test_steps_that_the_run_lacks_are_refused(run):
    for iteration, words in [("last:4", "too few"), ("latest", "two sources"), ("400-500", "It has '100', '200'")]:
        with pytest.raises(reshard.InputError, match=words):
            reshard.average(run, run.parent / "soup", "hf", iteration=iteration)
    for iteration in ("last:0", "300-100", "newest"):
        assert "a range as in 100-300" in export(run, iteration)[2]["error"]
