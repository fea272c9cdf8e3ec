"""Megatron-LM trains, saves in its default format, and resumes from our output at another layout."""

import functools
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import reshard
from tests.formats.megatron.optimizer import saved
from tests.support import tiny

pytestmark = pytest.mark.slow

# Name: family, ranks, layout. The vocabulary has no padding at any of them.
JOBS = {
    "TP2 x DP2": ("llama", 4, {"tp": 2}),
    "PP2": ("llama", 2, {"pp": 2}),
    "EP2": ("qwen3_moe", 2, {"ep": 2}),
    "EP1": ("qwen3_moe", 1, {}),
}


class Run(NamedTuple):
    result: dict
    folder: Path

    def distance(self, other):
        """The largest difference in the last three losses, and the RMS difference of the final master weights."""
        ours, theirs = (saved.tensors(run.folder / "final") for run in (self, other))
        gaps = torch.cat([(ours[key] - theirs[key]).flatten() for key in ours if ".state.param." in key])
        losses = zip(self.result["losses"][-3:], other.result["losses"][-3:], strict=True)
        return max(abs(a - b) for a, b in losses), gaps.square().mean().sqrt().item()


@pytest.fixture(scope="module")
def uninterrupted(local, tmp_path_factory):
    @functools.cache
    def run(job):
        family, world, layout = JOBS[job]
        folder = tmp_path_factory.mktemp("run")
        saved.convert(tiny.save(folder / "hf", family, vocab_size=256), folder / "seed", **layout)
        flags = [*reshard.args(folder / "seed").flags, "--finetune", "--use-distributed-optimizer"]
        saves = [("save", "default", folder / "half"), ("save", "fully_reshardable", folder / "half by name")]
        final = ("save", "fully_reshardable", folder / "final")
        return Run(local.run(world, flags, ("train", 3), *saves, ("train", 3), final), folder)

    return run


def resume(trainer, checkpoint, job, folder, control=False):
    """A control is told where it was, so that it has the same data and rates, and lacks only the optimizer's state."""
    _, world, layout = JOBS[job]
    flags = [*reshard.args(checkpoint, **layout).flags, *["--use-distributed-optimizer"] * control]
    actions = [*[("advance", 3)] * control, ("train", 3), ("save", "fully_reshardable", folder / "final")]
    return Run(trainer.run(world, flags, *actions), folder)


@pytest.mark.parametrize(("before", "after"), [("TP2 x DP2", "PP2"), ("EP2", "EP1"), ("EP1", "EP2")])
@pytest.mark.sample("EP2-EP1")
def test_training_goes_on_as_if_uninterrupted(before, after, local, uninterrupted, tmp_path):
    whole, layout = uninterrupted(before), JOBS[after][2]
    source = whole.folder / "half"
    assert reshard.inspect(source).optimizer["kind"] == "dp_reshardable"
    saved.convert(source, tmp_path / "kept/start", **layout)
    saved.convert(source, tmp_path / "dropped/start", optimizer="drop", **layout)
    saved.assert_same_state(tmp_path / "kept/start", whole.folder / "half by name")
    kept = resume(local, tmp_path / "kept/start", after, tmp_path / "kept")
    dropped = resume(local, tmp_path / "dropped/start", after, tmp_path / "dropped", control=True)

    noise, ours, without = (run.distance(whole) for run in (uninterrupted(after), kept, dropped))
    print(f"{before} to {after}: (loss, weights) noise {noise}, kept {ours}, dropped {without}")
    assert ours[0] < 2 * noise[0] < without[0]  # three losses measure the noise only roughly
    assert ours[1] < noise[1] < without[1] / 4
    for field in ("iteration", "samples", "scheduler"):
        assert kept.result[field] == whole.result[field]


def test_the_result_is_that_of_megatrons_own_resharding(local, uninterrupted, tmp_path):
    """Megatron can make this change itself, had the run been saved by name. So there is no noise to allow for."""
    folder = uninterrupted("TP2 x DP2").folder
    saved.convert(folder / "half", tmp_path / "start", pp=2)
    ours = resume(local, tmp_path / "start", "PP2", tmp_path / "ours")
    assert ours.distance(resume(local, folder / "half by name", "PP2", tmp_path / "megatrons")) == (0, 0)


def test_the_loss_scale_is_carried(local, tmp_path):
    saved.convert(tiny.save(tmp_path / "hf", "qwen3_moe"), tmp_path / "seed", dtype="fp16")
    scaling = ["--initial-loss-scale", "4", "--loss-scale-window", "2"]
    flags = [*reshard.args(tmp_path / "seed").flags, "--finetune", "--use-distributed-optimizer", *scaling]
    assert local.run(1, flags, ("train", 3), ("save", "default", tmp_path / "half"))["scale"] == 8
    saved.convert(tmp_path / "half", tmp_path / "out", ep=2)
    # One more step doubles it only if the count of good steps came along too.
    assert local.run(2, [*reshard.args(tmp_path / "out").flags, *scaling], ("train", 1))["scale"] == 16
