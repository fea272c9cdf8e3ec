import json
import shutil

import pytest
from click.testing import CliRunner

import reshard
from reshard.cli.app import app
from reshard.run.executor import LocalExecutor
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


@pytest.mark.parametrize("sign", [TRACKER, "iter_0000300/metadata.json", "iter_0000300/.metadata"])
def test_one_that_is_still_being_saved_is_skipped(sign, run):
    (run / sign).write_text("200") if sign == TRACKER else (run / sign).unlink()
    assert export(run)[:2] == (0, {100: "done", 200: "done", 300: "skipped"})
    assert not (run.parent / "hf-300").exists()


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


def test_a_diff_of_many_tensors_leads_with_a_summary(tmp_path):
    a, b = (tiny.save(tmp_path / name, "qwen3_moe", num_hidden_layers=5) for name in "ab")
    weights.edit(
        b, lambda tensors: [t.add_(1) for k, t in tensors.items() if ".experts." in k and ".layers.3." not in k]
    )
    lines = [" ".join(line.split()) for line in CliRunner().invoke(app, ["diff", str(a), str(b)]).stdout.splitlines()]
    assert lines[:2] == ["48 of 108 tensors differ, and 0 are in only one checkpoint", "By layer:"]
    assert [line.partition(",")[0] for line in lines[2:6]] == [
        "0-2 12 of 21 differ in each",
        "4 12 of 21 differ",
        "By module:",
        "experts.gate 16 of 20 differ",
    ]


@pytest.mark.parametrize("url", ["hf://acme/model", "https://huggingface.co/acme/model"])
def test_a_target_on_the_hub_is_refused_with_the_command_that_uploads(url, tmp_path):
    with pytest.raises(reshard.InputError, match=r"hf upload acme/model DIR \.$"):
        reshard.convert(tmp_path, url, "hf")
