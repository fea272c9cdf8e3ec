"""Megatron-LM loads the iteration that `reshard args` was given, or stops.

Each iteration of the run holds other weights, so the logits show which one it took.
"""

import shutil

import pytest
import torch

import reshard
from tests.oracle.judge import TOLERANCE
from tests.oracle.process import RefusedError

pytestmark = pytest.mark.slow

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def run(models, tmp_path):
    """Seed 0 at iteration 1, and seed 1 at iteration 2, which the tracker names."""
    for seed, name in enumerate(["run", "later"]):
        reshard.convert(models("qwen3", seed=seed).path, tmp_path / name, "megatron", executor="local")
    shutil.move(tmp_path / "later/iter_0000001", tmp_path / "run/iter_0000002")
    (tmp_path / "run" / TRACKER).write_text("2")
    return tmp_path / "run"


def test_an_iteration_outranks_the_tracker(run, models, trainer):
    first = models("qwen3", seed=0)
    flags = reshard.args(run / "iter_0000001").flags
    assert flags == reshard.args(run, iteration=1).flags
    assert trainer.start(flags, first, {}) < TOLERANCE
    assert trainer.start(reshard.args(run).flags, models("qwen3", seed=1), {}) < TOLERANCE
    (run / TRACKER).unlink()
    assert trainer.start(reshard.args(run / "iter_0000001").flags, first, {}) < TOLERANCE


def test_a_tracker_that_was_set_back_outranks_the_train_state(run, models, trainer):
    counts = ["consumed_train_samples", "skipped_train_samples", "consumed_valid_samples"]
    state = dict.fromkeys([*counts, "floating_point_operations_so_far"], torch.tensor(0))
    state |= dict.fromkeys(["do_train", "do_valid", "do_test", "release"], torch.tensor(False))
    (run / TRACKER).write_text("1")
    following = reshard.args(run).flags
    torch.save(state | {"step": torch.tensor(2)}, run / "latest_train_state.pt")
    assert trainer.start(following, models("qwen3", seed=1), {}) < TOLERANCE
    assert trainer.start(reshard.args(run).flags, models("qwen3", seed=0), {}) < TOLERANCE


def test_no_flag_outranks_a_release_but_our_advice_does(run, models, trainer):
    pinned = reshard.args(run / "iter_0000001").flags
    (run / "iter_0000002").rename(run / "release")
    (run / TRACKER).write_text("release")
    assert trainer.start(pinned, models("qwen3", seed=1), {}) < TOLERANCE
    with pytest.raises(reshard.InputError, match=f"Write 1 in .*/{TRACKER}"):
        reshard.args(run / "iter_0000001")
    (run / TRACKER).write_text("1")
    assert reshard.args(run / "iter_0000001").flags == pinned


@pytest.mark.parametrize(("folder", "stop"), [("", "SystemExit: 1"), ("iter_0000001", "FileNotFoundError")])
def test_megatron_stops_when_it_finds_nothing(run, models, trainer, folder, stop):
    flags = reshard.args(run / folder).flags
    flags[flags.index("--load") + 1] = "s3://bucket/run"  # which it takes for a relative path
    with pytest.raises(RefusedError, match=stop):
        trainer.start(flags, models("qwen3", seed=0), {})


def test_the_saved_args_alone_build_another_model_without_a_word(run, models, trainer):
    flags = ["--load", str(run), "--use-checkpoint-args", "--no-load-optim", "--no-load-rng", "--bf16"]
    flags += ["--vocab-size", "301", "--norm-epsilon", "1e-6"]
    model = models("qwen3", seed=1)
    assert trainer.start(flags, model, {}) > 0.01
    assert trainer.start([*flags, "--qk-layernorm"], model, {}) < TOLERANCE


def test_a_list_of_moe_layers_needs_per_layer_keys(models, trainer, tmp_path):
    """As slime's and miles' scripts give it."""
    model = models("qwen3_moe")

    def start(name, **options):
        reshard.convert(model.path, tmp_path / name, "megatron", executor="local", **options)
        return trainer.start([*reshard.args(tmp_path / name).flags, "--moe-layer-freq", "[1,1]"], model, {})

    assert start("apart", key_scheme="per-layer") < TOLERANCE
    with pytest.raises(RefusedError, match=r"decoder\.layers\.0\."):
        start("stacked")
